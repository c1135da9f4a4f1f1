//! Holds the live rules against the API, and against those from before the last handover.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::Duration,
};

use proxyshift_dataplane::{Assessment, routes};
use proxyshift_model::{Family, Frontend, Mode, NodePortAddresses, Parity, ProbeResult, ServiceMap, counted};
use proxyshift_standby::{Error::Unread, Routes};
use serde::Serialize;

use crate::{Error, Host, api::Reader};

/// kube-proxy trails the API by a sync, so a difference must outlast its minSyncPeriod and these.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];
const LONGEST_SYNC_PERIOD: Duration = Duration::from_secs(30);
const TO_LIST: Duration = Duration::from_secs(10);
const MOST_LINES: usize = 20;

type Differences = BTreeMap<Frontend, String>;

/// The running kube-proxy's routes.
struct Live {
    mode: Mode,
    maps: BTreeMap<Family, ServiceMap>,
    not_understood: Vec<String>,
    min_sync_period: Duration,
    /// The families in which this node has an address, and so needs rules.
    families: Vec<Family>,
    /// The configuration may leave a family without an address for NodePorts.
    narrows_node_ports: bool,
    /// Of the Service that claims each frontend with a difference.
    namespaces: BTreeMap<Frontend, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Fine,
    Wrong,
    #[default]
    Unknown,
}

#[derive(Default, Serialize)]
pub struct Verification {
    pub verdict: Verdict,
    pub message: String,
    pub mode: Option<Mode>,
    pub frontends: usize,
    pub parity: Option<Parity>,
    pub api: Option<Agreement>,
    pub probes: Vec<ProbeResult>,
    pub not_understood: Vec<String>,
    /// Why a comparison was left out.
    pub skipped: Vec<String>,
}

#[derive(Serialize)]
pub struct Agreement {
    /// Whose credentials the API was asked with.
    pub found_by: &'static str,
    pub wrong: usize,
    pub failures: Vec<String>,
    /// Of the Services that are routed wrongly.
    #[serde(skip)]
    pub(crate) namespaces: BTreeSet<String>,
}

pub fn verify(host: &Host) -> Verification {
    let mut found = Verification::default();
    (found.verdict, found.message) = match found.compare(host) {
        Ok(()) => found.conclude(),
        Err(reason) => (Verdict::Unknown, format!("Could not verify: {reason}")),
    };
    found
}

impl Verification {
    fn compare(&mut self, host: &Host) -> Result<(), Error> {
        let reader = host.reader();
        let found_by = reader.as_ref().map_or("", |reader| reader.found_by);
        let (live, differences) = settle(host, reader)?;
        self.mode = Some(live.mode);
        self.frontends = live.maps.values().map(|map| map.routes.len()).sum();
        if !live.not_understood.is_empty() {
            self.not_understood = live.not_understood.into_iter().take(MOST_LINES).collect();
            return Err(Error::NotUnderstood(self.not_understood[0].clone()));
        }
        let differences =
            differences.map_err(|reason| self.skipped.push(format!("the API was not asked: {reason}"))).ok();
        self.api = differences.as_ref().map(|all| Agreement {
            found_by,
            wrong: all.len(),
            namespaces: all.keys().filter_map(|frontend| live.namespaces.get(frontend)).cloned().collect(),
            failures: all
                .iter()
                .take(MOST_LINES)
                .map(|(frontend, why)| format!("{frontend}: {why}"))
                .collect(),
        });
        match Routes::last(&host.state) {
            Ok(Some(served)) => {
                let (parity, none) = (self.parity.insert(Parity::default()), ServiceMap::default());
                for (family, new) in &live.maps {
                    let old = served.maps.iter().find(|(plane, _)| plane.family == *family);
                    let (old_mode, old) = old.map_or((live.mode, &none), |(plane, map)| (plane.mode, map));
                    parity.compare_later((old_mode, old), (live.mode, new), differences.as_ref());
                }
            }
            Ok(None) => self.skipped.push("no handover has recorded earlier rules".to_owned()),
            Err(error) => self.skipped.push(format!("the earlier rules cannot be read: {error}")),
        }
        Ok(())
    }

    fn conclude(&self) -> (Verdict, String) {
        let frontends = counted(self.frontends, "frontend");
        match (&self.api, &self.parity) {
            (Some(Agreement { wrong: 0, .. }), _) => {
                (Verdict::Fine, format!("{frontends} as the API has it"))
            }
            (Some(Agreement { wrong, failures, .. }), _) => {
                (Verdict::Wrong, format!("{} routed wrongly: {}", counted(*wrong, "frontend"), failures[0]))
            }
            // Age cannot explain this: there is always the `kubernetes` Service.
            (None, Some(parity)) if self.frontends == 0 && parity.frontends > 0 => {
                (Verdict::Wrong, "No Service is routed any more".to_owned())
            }
            (None, Some(parity)) if parity.identical + parity.expected > 0 => {
                (Verdict::Fine, parity.to_string())
            }
            (None, _) => {
                (Verdict::Unknown, format!("Nothing could be compared: {}", self.skipped.join("; ")))
            }
        }
    }
}

/// The live routes, and those of their differences from the API that were there at every look.
fn settle(host: &Host, reader: Result<Reader, Error>) -> Result<(Live, Result<Differences, Error>), Error> {
    let declared = reader.and_then(|reader| Ok((reader.declared(TO_LIST)?, reader)));
    let mut live = Live::read(host)?;
    let (mut lasting, reader) = match declared {
        Ok((declared, reader)) => (live.differences(&declared), reader),
        Err(reason) => return Ok((live, Err(reason))),
    };
    for pause in [PAUSES[0], PAUSES[1] + live.min_sync_period.min(LONGEST_SYNC_PERIOD)] {
        if lasting.is_empty() || !live.not_understood.is_empty() {
            break;
        }
        thread::sleep(pause);
        let declared = reader.declared(TO_LIST)?;
        live = Live::read(host)?;
        lasting =
            live.differences(&declared).into_iter().filter(|(at, _)| lasting.contains_key(at)).collect();
    }
    Ok((live, Ok(lasting)))
}

impl Live {
    fn read(host: &Host) -> Result<Live, Error> {
        let observation = host.finder.observe();
        let mut assessment = Assessment::read(&host.finder.host_root, &observation, &[]);
        let Some(running) = assessment.live.clone() else {
            let reason = assessment.why_residue_is_unknown();
            return Err(reason.map_or(Error::NoKubeProxy, |reason| Unread(reason).into()));
        };
        // The rules of the process before it would pass for its own.
        if running.synced.is_empty() {
            return Err(Error::NotSynced(running.mode));
        }
        let (mut maps, mut not_understood) = (BTreeMap::new(), Vec::new());
        for family in Family::ALL {
            let decoded = match running.plane(family).filter(|plane| assessment.programmed.contains(plane)) {
                Some(plane) => routes::read(&mut assessment, plane, &|_| true)?,
                None => routes::Decoded::default(),
            };
            not_understood.extend(decoded.not_understood);
            maps.insert(family, decoded.map);
        }
        if let Some(problem) = assessment.snapshot.problems().pop() {
            return Err(Unread(problem).into());
        }
        let config = observation.proxy().and_then(|proxy| proxy.config.as_ref());
        let routable = assessment.node_addresses().into_iter().filter(|address| match address {
            std::net::IpAddr::V6(address) if address.is_unicast_link_local() => false,
            _ => !address.is_loopback(),
        });
        Ok(Live {
            mode: running.mode,
            maps,
            not_understood,
            namespaces: BTreeMap::new(),
            min_sync_period: config
                .map(|config| config.settings(running.mode).min_sync_period)
                .unwrap_or_default(),
            families: routable.map(Family::of).collect(),
            narrows_node_ports: config.is_some_and(|config| !config.node_port_addresses.is_empty()),
        })
    }

    fn differences(&mut self, declared: &proxyshift_model::Declared) -> Differences {
        let routed = self.maps.values().flat_map(|map| map.routes.keys());
        let judged = declared.frontends.keys().chain(routed).filter_map(|frontend| {
            let map = self.maps.get(&frontend.family())?;
            let route = map.routes.get(frontend);
            let has_no_address = !self.families.contains(&frontend.family())
                || (frontend.ip().is_none()
                    && self.narrows_node_ports
                    && map.node_port_addresses == NodePortAddresses::default());
            if route.is_none() && has_no_address {
                return None;
            }
            Some((*frontend, declared.disagreement(frontend, route)?))
        });
        let differences: Differences = judged.collect();
        let namespace =
            |frontend| Some(declared.frontends.get(frontend)?.first()?.service.split_once('/')?.0.to_owned());
        self.namespaces =
            differences.keys().filter_map(|frontend| Some((*frontend, namespace(frontend)?))).collect();
        differences
    }
}
