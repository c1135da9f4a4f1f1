//! How this node's kube-proxy gets restarted. It comes from the command line, never from a request.

use std::time::Duration;

use proxyshift_conformance::Target;

#[derive(clap::Args, Clone, Debug)]
pub struct Switching {
    /// Run by `sh -c` to restart kube-proxy in $PROXYSHIFT_MODE, on the way back too [default: wait for someone else to]
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub exec: Option<String>,

    /// How long kube-proxy may take to be restarted and to sync, such as 90s or 1h
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    pub timeout: Duration,

    #[command(flatten)]
    pub targets: Targets,
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Targets {
    /// Also try this from the host: tcp://HOST:PORT, or http://HOST/PATH for a status below 400
    #[arg(long = "target", value_name = "URL")]
    pub urls: Vec<Target>,
}

fn command(text: &str) -> anyhow::Result<String> {
    anyhow::ensure!(!text.trim().is_empty(), "the command is empty");
    Ok(text.to_owned())
}

pub fn duration(text: &str) -> anyhow::Result<Duration> {
    let period = proxyshift_model::period(text)?;
    anyhow::ensure!(!period.is_zero(), "it must be more than zero");
    Ok(period)
}
