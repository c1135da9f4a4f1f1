//! The node's own kube-proxy, started again in the twin in the target mode.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use proxyshift_kernel::twin::{Inside, Program, Running};
use proxyshift_kube_proxy::{Listening, ProcessView, has_metrics_port, last_errors, listening, progress};
use proxyshift_model::{Family, Mode, ProxyProcess, Setting, StoredConfig, SyncState};
use serde_json::{Value, json};

use super::{
    api::Api,
    objects::{NODE_NAME, Objects},
};
use crate::{Error, error::failed_to};

const LONGEST_START: Duration = Duration::from_secs(300);
/// How long a sync that was tried may take to show. One gauge for both families hides which was tried.
const DOUBT: Duration = Duration::from_millis(300);
const DOUBT_WITH_ONE_GAUGE: Duration = Duration::from_secs(10);
/// kube-proxy opens its metrics port before it lists the Services, if it can.
const TO_OPEN_METRICS: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(25);

/// What kube-proxy said, when it died or could not write its rules.
pub struct Refusal(pub Vec<String>);

pub struct Start<'a> {
    pub process: &'a ProxyProcess,
    pub stored: &'a StoredConfig,
    pub mode: Mode,
    /// They replace what is stored.
    pub settings: &'a [Setting],
    pub families: Vec<Family>,
}

impl Start<'_> {
    /// Runs kube-proxy until `has_rules` agrees that it has synced, and gives all that listened then.
    pub fn run(
        &self,
        twin: &Inside<'_>,
        objects: Objects,
        has_rules: impl Fn() -> bool,
    ) -> Result<Result<BTreeSet<Listening>, Refusal>, Error> {
        let api = Api::serve(objects)?;
        let (arguments, input) = self.configuration(&format!("http://{}", api.address));
        let mut proxy =
            twin.start(Program { input, ..beside(self.process, replacement(self.process), arguments)? })?;
        let (began, mut tried_since) = (Instant::now(), None);
        while began.elapsed() < LONGEST_START {
            thread::sleep(POLL);
            if let Some(status) = proxy.ended()? {
                return Ok(Err(Refusal::of(&proxy, &format!("it ended with {status}"))));
            }
            let Some((sync, tries)) = progress(&self.stored.config) else {
                if api.since_listing() > Some(TO_OPEN_METRICS) && !has_metrics_port(&self.stored.config) {
                    return Err(Error::NoMetrics);
                }
                continue;
            };
            let has_tried = |family| {
                [Some(family), None].iter().any(|key| tries.get(key).is_some_and(|&count| count > 0))
            };
            if !self.families.iter().all(|&family| has_tried(family))
                || tries.values().all(|&count| count == 0)
            {
                continue;
            }
            let has_one_gauge = matches!(sync, SyncState::Shared { .. });
            if self.families.iter().all(|&family| sync.last(family).is_some())
                && (!has_one_gauge || has_rules())
            {
                return Ok(Ok(listening(None).map_err(failed_to("list the twin's listeners"))?));
            }
            let doubt = if has_one_gauge { DOUBT_WITH_ONE_GAUGE } else { DOUBT };
            if tried_since.get_or_insert_with(Instant::now).elapsed() > doubt {
                return Ok(Err(Refusal::of(&proxy, "its first sync failed")));
            }
        }
        Err(Error::NoSync(LONGEST_START))
    }

    /// Its command line and its file. It may not size the conntrack table, which all namespaces share.
    fn configuration(&self, api: &str) -> (Vec<String>, Vec<u8>) {
        let own = [
            ("proxy-mode", Setting::new("mode", self.mode.as_str())),
            ("kubeconfig", Setting::new("clientConnection.kubeconfig", "")),
            ("kube-api-content-type", Setting::new("clientConnection.contentType", "application/json")),
            ("conntrack-max-per-core", Setting::new("conntrack.maxPerCore", 0)),
            ("oom-score-adj", Setting::new("oomScoreAdj", 1000)),
        ];
        let fixes: Vec<String> = self.settings.iter().filter_map(Setting::flag).collect();
        // A list that is given twice grows.
        let replaced: Vec<&str> =
            fixes.iter().filter_map(|flag| flag.strip_prefix("--")?.split('=').next()).collect();
        let mut arguments = vec!["proxyshift-twin".to_owned()];
        arguments.extend(self.stored.flags.arguments(&replaced));
        arguments.extend([
            format!("--master={api}"),
            format!("--hostname-override={NODE_NAME}"),
            "--v=2".into(),
        ]);
        let Some(mut document) = self.stored.document.clone() else {
            let flag = |(name, Setting { value, .. }): &(&str, Setting)| {
                format!("--{name}={}", value.as_str().map_or(value.to_string(), str::to_owned))
            };
            arguments.extend(own.iter().map(flag).chain(fixes.iter().cloned()));
            return (arguments, Vec::new());
        };
        for Setting { path, value } in own.iter().map(|(_, setting)| setting).chain(self.settings) {
            // A section of the wrong kind is left for kube-proxy to refuse.
            let field = path.split('.').try_fold(&mut document, |section, key| {
                (section.is_object() || section.is_null()).then(|| &mut section[key])
            });
            field.into_iter().for_each(|field: &mut Value| *field = json!(value));
        }
        arguments.push(format!("--config={}", Program::INPUT));
        (arguments, document.to_string().into_bytes())
    }
}

/// Runs a fix's command with kube-proxy's programs. Says whether it succeeded.
pub fn run_command(twin: &Inside<'_>, process: &ProxyProcess, command: &[String]) -> Result<bool, Error> {
    let view = ProcessView::open(process).map_err(failed_to("see kube-proxy's files"))?;
    // Where an image has only `iptables`, that is a multi-call program, which goes by the name that it is given.
    let find = |name: &String| view.which(name).or_else(|| view.which(name.split_once('-')?.0));
    let Some(path) = command.first().and_then(find) else { return Ok(false) };
    let (mut running, began) = (twin.start(beside(process, Some(path), command.to_vec())?)?, Instant::now());
    while began.elapsed() < LONGEST_START {
        match running.ended()? {
            Some(status) => return Ok(status.success()),
            None => thread::sleep(POLL / 5),
        }
    }
    Ok(false)
}

/// The file that an upgrade has put in the place of the one that runs.
fn replacement(process: &ProxyProcess) -> Option<PathBuf> {
    let running = procfs::process::Process::new(process.pid).ok()?.exe().ok()?;
    let path = PathBuf::from(running.to_str()?.strip_suffix(" (deleted)")?);
    ProcessView::open(process).ok()?.resolve(&path).ok().map(|_| path)
}

fn beside(process: &ProxyProcess, path: Option<PathBuf>, arguments: Vec<String>) -> Result<Program, Error> {
    let status = procfs::process::Process::new(process.pid).and_then(|process| process.status());
    let status =
        status.map_err(|error| Error::Unread(format!("cannot examine kube-proxy's process: {error}")))?;
    // Opened last, since it makes sure that the process is still the same.
    let view = ProcessView::open(process).map_err(failed_to("see kube-proxy's files"))?;
    let leads_outside =
        |name: &str| name.starts_with("KUBERNETES_") || ["KUBECONFIG", "NOTIFY_SOCKET"].contains(&name);
    Ok(Program {
        beside: process.pid,
        user: (status.euid, status.egid),
        path,
        arguments: arguments.into_iter().map(Into::into).collect(),
        environment: view.environment().iter().filter(|(name, _)| !leads_outside(name)).cloned().collect(),
        input: Vec::new(),
    })
}

impl Refusal {
    fn of(proxy: &Running, ending: &str) -> Refusal {
        Refusal(last_errors(&proxy.output()).into_iter().chain([ending.to_owned()]).collect())
    }
}
