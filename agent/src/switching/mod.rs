//! How this node's kube-proxy gets restarted. It comes from the command line, never from a request.

mod in_cluster;
pub mod label;
mod slot;

use std::{cell::LazyCell, sync::atomic::AtomicBool, time::Duration};

use proxyshift_handover::{Event, Exec, Handover, Soak, Switch, Wait};

use crate::{
    commands::verify::await_fixtures,
    host::Host,
    probing::{Probes, Targets},
};

#[derive(clap::Args, Clone, Debug)]
pub struct Switching {
    /// Run by `sh -c` to restart kube-proxy in $PROXYSHIFT_MODE, on the way back too [default: wait for someone else to]
    #[arg(long, value_name = "CMD", value_parser = command)]
    exec: Option<String>,

    /// How long kube-proxy may take to be restarted and to sync, such as 90s or 1h
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    timeout: Duration,

    #[command(flatten)]
    pub targets: Targets,
}

impl Switching {
    pub fn has_command(&self) -> bool {
        self.exec.is_some()
    }

    pub fn with_handover<T>(
        &self,
        host: &Host,
        soak: Option<Soak>,
        abort: &AtomicBool,
        on_event: &dyn Fn(Event<'_>),
        work: impl FnOnce(Handover<'_>) -> T,
    ) -> T {
        let mut switch: Box<dyn Switch> =
            match self.exec.as_ref().map(|command| Exec::new(command, &host.state)) {
                exec if host.api.takes_requests => Box::new(in_cluster::InCluster::new(host, exec, on_event)),
                Some(exec) => Box::new(exec),
                None => Box::new(Wait),
            };
        // Looked up once, so that later probes need no API.
        let probes = LazyCell::new(|| {
            let probes = Probes::find(host);
            if probes.usable().is_ok() && matches!(proxyshift_handover::pending(&host.state), Ok(None)) {
                await_fixtures(host);
            }
            if probes.expire_within(self.timeout + soak.map_or(Duration::ZERO, |soak| soak.period)) {
                on_event(Event::Notice(
                    "Caution: the fixtures may expire before this ends, and their probes are then skipped.",
                ));
            }
            probes
        });
        work(Handover {
            host_root: &host.finder.host_root,
            state: &host.state,
            observe: &|| host.finder.observe(),
            declared: &|| host.declared(),
            cluster: &|| host.cluster_network(),
            probe: &|| probes.run_in_handover(host, &self.targets),
            latency: &|| host.finder.observe_with_latency().1,
            soak,
            switch: &mut *switch,
            on_event,
            abort,
            timeout: self.timeout,
        })
    }
}

fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("the command is empty") } else { Ok(text.to_owned()) }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    match proxyshift_model::period(text)? {
        Duration::ZERO => Err("it must be more than zero".to_owned()),
        timeout => Ok(timeout),
    }
}
