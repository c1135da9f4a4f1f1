use std::path::PathBuf;

use proxyshift_model::{ConfiguredMode, KubeProxy, Mode, Observation, SyncState, printable};

use crate::{
    ApiServer, Latency,
    error::Error,
    kubeconfig,
    launch::{self, Launch},
    port::{self, Answers, Port},
    process::{self, Candidate, Program},
};

/// Looks for the kube-proxy of the calling thread's network namespace.
#[derive(Clone, Debug)]
pub struct Finder {
    pub host_root: PathBuf,
    /// Its metrics port, instead of the one that its configuration names.
    pub url: Option<String>,
}

/// A process that runs kube-proxy, or may.
struct Found {
    candidate: Candidate,
    launch: Result<Launch, Error>,
    /// The metrics port that this very process holds.
    port: Option<Port>,
}

type Sighting = (Observation, Option<Latency>);

impl Finder {
    /// Blocks for a few milliseconds, or up to 9 s when kube-proxy hangs.
    pub fn observe(&self) -> Observation {
        self.observe_with_latency().0
    }

    pub fn observe_with_latency(&self) -> (Observation, Option<Latency>) {
        self.look().unwrap_or_else(|reason| (Observation::Unknown(shown(&reason)), None))
    }

    /// How many kube-proxies run, where `observation` or the list of processes tells.
    pub fn count(&self, observation: &Observation) -> Option<usize> {
        match observation {
            Observation::Absent => Some(0),
            Observation::Running(_) => Some(1),
            Observation::Unknown(_) => Some(find().ok()?.iter().filter(|found| found.is_certain()).count())
                .filter(|&count| count > 0),
        }
    }

    /// The API server that kube-proxy is told to use.
    pub fn api_server(&self) -> Option<ApiServer> {
        let found = find().ok()?;
        found.iter().find_map(|one| kubeconfig::api_server(&one.candidate, one.launch.as_ref().ok()?))
    }

    /// The kubeconfig that kube-proxy is given, for a command that has none of its own.
    pub fn kubeconfig(&self) -> Option<serde_json::Value> {
        find().ok()?.iter().find_map(|one| kubeconfig::borrowed(&one.candidate, one.launch.as_ref().ok()?))
    }

    fn look(&self) -> Result<Sighting, Error> {
        let given = self.url.as_deref().map(port::addresses_of_url).transpose()?;
        let found = the_only_one(find()?)?;
        let port = match (&given, &found) {
            (Some(addresses), _) => port::listening(addresses)?,
            (None, Some(Found { port: Some(port), .. })) => Some(*port),
            (None, Some(found)) if found.is_certain() => match found.unchanged() {
                Some(_) => None,
                None => port::among_first_listeners(&found.candidate),
            },
            (None, _) => {
                port::listening(&port::likely_addresses(None))?.filter(|port| port.listener.uid == 0)
            }
        };
        match (port.map(|port| (port, port.ask())), found) {
            (Some((port, Ok(answers))), found) => {
                let found = found.filter(|found| found.is_certain());
                Ok(answering(found.as_ref(), port, answers))
            }
            (Some((_, Err(reason))), Some(found)) => silent(found, reason),
            (None, Some(found)) => silent(found, Error::NotListening),
            (Some((_, Err(reason))), None) => Err(reason),
            (None, None) if process::host_is_hidden(&self.host_root) => Err(Error::HostHidden),
            (None, None) => Ok((Observation::Absent, None)),
        }
    }
}

impl Found {
    /// k3s and kubelite may be running without their kube-proxy, unless they hold its port.
    fn is_certain(&self) -> bool {
        self.candidate.program == Program::KubeProxy || self.port.is_some()
    }

    fn name(&self) -> String {
        format!("{} (pid {})", self.candidate.process.program, self.candidate.process.pid)
    }

    /// The stored settings, if they are provably the ones that the process started with.
    fn unchanged(&self) -> Option<&Launch> {
        // k3s wipes its command line, which overrides its files.
        let launch = self.launch.as_ref().ok().filter(|_| self.candidate.program != Program::K3s);
        launch.filter(|launch| self.candidate.started_after(launch.changed))
    }
}

fn find() -> Result<Vec<Found>, Error> {
    let mut found = Vec::new();
    for candidate in process::candidates()? {
        let read = launch::read(candidate.program, &candidate.arguments, &candidate.view).transpose();
        let config = read.as_ref().and_then(|read| Some(&read.as_ref().ok()?.stored.config));
        let port = port::held_by(&candidate, &port::likely_addresses(config))?;
        if read.is_some() || port.is_some() {
            let launch = read.unwrap_or(Err(Error::Disabled));
            found.push(Found { candidate, launch, port });
        }
    }
    Ok(found)
}

fn the_only_one(found: Vec<Found>) -> Result<Option<Found>, Error> {
    let (mut certain, mut possible): (Vec<_>, Vec<_>) = found.into_iter().partition(Found::is_certain);
    if certain.len() > 1 {
        return Err(Error::Several(certain.iter().map(Found::name).collect()));
    }
    Ok(certain.pop().or(possible.pop()))
}

fn answering(found: Option<&Found>, port: Port, answers: Answers) -> Sighting {
    let Answers { mode, metrics, config } = answers;
    let sync = match &metrics {
        Ok(metrics) => metrics.sync(),
        Err(reason) => SyncState::Unknown { reason: shown(reason) },
    };
    let mut proxy = describe(found, mode, sync, metrics.as_ref().ok().and_then(|metrics| metrics.release));
    match config {
        Ok(config) => proxy.config = Some(config),
        Err(problem) => proxy.problems.push(shown(&problem)),
    }
    let instance = port.listener.inode;
    let latency = metrics.ok().map(|metrics| Latency {
        instance,
        mode,
        histograms: metrics.histograms,
        last_queued: metrics.last_queued,
    });
    (Observation::Running(Box::new(proxy)), latency)
}

fn shown(error: &Error) -> String {
    printable(&error.to_string()).into_owned()
}

fn silent(found: Found, reason: Error) -> Result<Sighting, Error> {
    let mode = found.unchanged().and_then(|launch| launch.stored.config.mode).filter(|_| found.is_certain());
    let Some(mode) = mode else {
        let (process, reason) = (found.name(), Box::new(reason));
        return Err(Error::ModeUnproven { process, reason, settings: found.launch.err().map(Box::new) });
    };
    let sync = SyncState::Unknown { reason: shown(&reason) };
    Ok((Observation::Running(Box::new(describe(Some(&found), mode, sync, None))), None))
}

fn describe(
    found: Option<&Found>,
    mode: Mode,
    sync: SyncState,
    release: Option<proxyshift_model::Release>,
) -> KubeProxy {
    let default = release.map(|release| release.default_mode());
    let stored = match found {
        None => Err("its process was not found, so neither was its configuration".to_owned()),
        Some(Found { launch: Err(problem), .. }) => Err(problem.to_string()),
        Some(Found { launch: Ok(Launch { stored, changed, .. }), candidate, .. }) => {
            let mut stored = stored.clone();
            // k3s hides its command line. If its files have not changed, that is where the mode comes from.
            if candidate.program == Program::K3s
                && stored.config.mode != Some(mode)
                && candidate.started_after(*changed)
            {
                (stored.config.mode, stored.file) = (Some(mode), None);
            }
            Ok(stored)
        }
    };
    let configured = stored.as_ref().ok().and_then(|stored| {
        let set = stored.config.mode;
        Some(ConfiguredMode { mode: set.or(default)?, defaulted: set.is_none(), file: stored.file.clone() })
    });
    let mut problems: Vec<_> =
        stored.as_ref().err().map(|text| printable(text).into_owned()).into_iter().collect();
    if stored.is_ok() && configured.is_none() {
        problems.push("no mode is set, and the default depends on a release that could not be read".into());
    }
    KubeProxy {
        mode,
        configured,
        release,
        process: found.map(|found| found.candidate.process.clone()),
        sync,
        iptables_backend: found.and_then(|found| found.candidate.view.iptables_backend()),
        config: found.and_then(Found::unchanged).map(|launch| launch.stored.config.clone()),
        stored: stored.ok(),
        problems,
    }
}
