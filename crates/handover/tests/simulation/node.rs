//! A model of a node: its kube-proxy, the rules in its kernel, and its state directory.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use proxyshift_handover::{Baseline, Journal, LastMove, Now};
use proxyshift_model::{Family, Form, KubeProxy, Mode, Observation, ProxyProcess, SyncState};

/// Each Service's one backend, by its number. All have both IP families.
pub type Services = BTreeMap<u8, u8>;

/// These are never deleted, so something must always serve them.
pub const LASTING: std::ops::Range<u8> = 1..7;
pub const FIRST_PID: i32 = 101;
const MISROUTED: u8 = 200;
pub const LAST_WORDS: &str = "no such table";
const LATER: Duration = Duration::from_secs(12);

/// What a kube-proxy does once it has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    Healthy,
    Dies,
    CrashLoops,
    Hangs,
    SyncsOneFamily,
    Misroutes,
    FailsProbes,
    /// Its rules are right and pass the probes, but real clients get no answer.
    FailsClients,
    /// It works, and ends some time after its first sync.
    DiesLater,
    /// Its probes begin to fail once the standby has long gone.
    FailsProbesLater,
}

#[derive(Clone, Debug)]
pub struct Proxy {
    pub mode: Mode,
    pub pid: i32,
    pub temper: Temper,
    started: Duration,
    pub synced: [Option<Timestamp>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// kube-proxy is stopped, and will be started in this mode.
    Restart(Mode),
    Start(Mode),
    /// Of the kube-proxy with this pid.
    Sync(i32),
    Die(i32),
    ChangeBackend(u8),
    Create(u8),
    Delete(u8),
}

impl Happening {
    /// The one that it changes in the API.
    fn service(self) -> Option<u8> {
        match self {
            Happening::ChangeBackend(service) | Happening::Create(service) | Happening::Delete(service) => {
                Some(service)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Disk {
    pub journal: Option<Journal>,
    pub routes: Option<Services>,
    pub history: Option<LastMove>,
    pub baseline: Option<Baseline>,
    pub is_full: bool,
    pub is_journal_damaged: bool,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub clock: Duration,
    pub boots: u32,
    pub api: Services,
    pub proxy: Option<Proxy>,
    pub configured: Mode,
    /// Of kube-proxy in each mode. Any other is healthy.
    pub tempers: BTreeMap<Mode, Temper>,
    pub rules: BTreeMap<(Mode, Family), Services>,
    pub standby: Option<Services>,
    /// The routes that a running process has. They are its standby's too, while it keeps that.
    pub copy: Option<Services>,
    pub keeps_standby: bool,
    pub follows_api: bool,
    /// Those that the API has changed, and the copied rules have not.
    pub changed: BTreeSet<u8>,
    pub is_api_watched: bool,
    /// The rules showed a change that the API had undone before its watch began. Nothing tells which is right.
    disputed: BTreeSet<u8>,
    /// Since when each of the standby's routes has been out of date, and the longest that any was.
    stale_since: BTreeMap<(u8, Option<u8>), Duration>,
    pub longest_stale: Duration,
    pub holds_packets: bool,
    pub disk: Disk,
    pub died_at: Option<Duration>,
    /// That of the kube-proxy whose rules were copied. Its faults are no fault of a restart.
    pub earlier_temper: Option<Temper>,
    /// How long a restart and a first sync each take.
    pub delay: Duration,
    last_pid: i32,
    agenda: Vec<(Duration, Happening)>,
    /// Set while nothing that we do or fail to do could keep the Services up.
    pub is_excused: bool,
    /// Its standby was taken from it, so any restart may leave a gap.
    pub is_exposed: bool,
    /// Only a journal that is now damaged told of it. Set until that restart has led to a sync.
    pub is_restart_forgotten: bool,
    /// The first moment at which a lasting Service had nothing to serve it.
    pub went_dark: Option<Duration>,
}

impl Node {
    pub fn serving_in(mode: Mode, delay: Duration) -> Node {
        let mut node = Node {
            clock: Duration::ZERO,
            boots: 0,
            api: (LASTING.start..LASTING.end + 2).map(|service| (service, 1)).collect(),
            proxy: None,
            configured: mode,
            tempers: BTreeMap::new(),
            rules: BTreeMap::new(),
            standby: None,
            copy: None,
            keeps_standby: false,
            follows_api: false,
            changed: BTreeSet::new(),
            is_api_watched: false,
            disputed: BTreeSet::new(),
            stale_since: BTreeMap::new(),
            longest_stale: Duration::ZERO,
            holds_packets: false,
            disk: Disk::default(),
            died_at: None,
            earlier_temper: None,
            delay,
            last_pid: FIRST_PID - 1,
            agenda: vec![(Duration::ZERO, Happening::Start(mode))],
            is_excused: true,
            is_exposed: false,
            is_restart_forgotten: false,
            went_dark: None,
        };
        node.pass(delay + Duration::from_secs(1));
        node
    }

    pub fn now(&self) -> Now {
        Now { date: Timestamp::UNIX_EPOCH + Duration::from_secs(1) + self.clock, clock: self.clock }
    }

    pub fn schedule(&mut self, after: Duration, happening: Happening) {
        self.agenda.push((self.clock + after, happening));
    }

    pub fn cancel(&mut self, happening: Happening) {
        self.agenda.retain(|(_, one)| *one != happening);
    }

    pub fn may_have_a_gap(&self) -> bool {
        self.is_exposed || self.is_restart_forgotten
    }

    pub fn awaits_restart(&self) -> bool {
        self.agenda.iter().any(|(_, one)| matches!(one, Happening::Restart(_)))
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.clock + time;
        while let Some(index) =
            (0..self.agenda.len()).filter(|&n| self.agenda[n].0 <= end).min_by_key(|&n| self.agenda[n].0)
        {
            let (when, happening) = self.agenda.remove(index);
            self.clock = self.clock.max(when);
            self.undergo(happening);
            self.check_service();
        }
        self.clock = end;
        self.check_service();
    }

    pub fn reboot(&mut self) {
        (self.proxy, self.standby, self.holds_packets, self.is_excused) = (None, None, false, true);
        self.boots += 1;
        self.rules.clear();
        self.agenda.retain(|(_, one)| one.service().is_some());
        self.schedule(self.delay, Happening::Start(self.configured));
    }

    /// A journal of an earlier boot is only a note of where the node came from.
    pub fn unfinished(&self) -> Option<&Journal> {
        self.disk.journal.as_ref().filter(|journal| journal.boot_id == self.boots.to_string())
    }

    pub fn serves(&self) -> bool {
        let has_all = |services: &Services| LASTING.clone().all(|service| services.contains_key(&service));
        let in_rules =
            |family| self.rules.iter().any(|((_, of), services)| *of == family && has_all(services));
        self.standby.as_ref().is_some_and(has_all) || Family::ALL.into_iter().all(in_rules)
    }

    pub fn end_process(&mut self) {
        (self.copy, self.keeps_standby, self.follows_api, self.is_api_watched) = (None, false, false, false);
        self.changed.clear();
        self.disputed.clear();
    }

    pub fn follow_rules(&mut self) {
        let rules = self.live_rules();
        let is_disputed = |service: &u8| {
            self.is_api_watched
                && !self.changed.contains(service)
                && rules.get(service) != self.api.get(service)
        };
        self.disputed = (0..16).filter(is_disputed).collect();
        self.copy = Some(rules);
    }

    /// As the keeper does.
    fn keep_standby(&mut self) {
        if let Some(copy) = self.copy.as_mut().filter(|_| self.follows_api) {
            copy.retain(|service, _| !self.changed.contains(service));
            copy.extend(self.api.iter().filter(|(service, _)| self.changed.contains(service)));
        }
        if self.keeps_standby && self.standby.is_some() {
            self.standby.clone_from(&self.copy);
        }
        let standby = self.standby.as_ref().filter(|_| self.is_api_watched || self.keeps_standby);
        let routes = standby.into_iter().flat_map(|standby| {
            standby.keys().chain(self.api.keys()).map(|service| (*service, standby.get(service).copied()))
        });
        let stale = routes.filter(|(service, backend)| {
            *backend != Some(MISROUTED) && self.api.get(service) != backend.as_ref()
        });
        let stale =
            stale.filter(|(service, _)| !self.disputed.contains(service) || self.changed.contains(service));
        let since = |route| self.stale_since.get(&route).copied().unwrap_or(self.clock);
        self.stale_since = stale.map(|route| (route, since(route))).collect();
        let longest = self.stale_since.values().map(|since| self.clock - *since).max();
        self.longest_stale = self.longest_stale.max(longest.unwrap_or_default());
    }

    fn check_service(&mut self) {
        self.keep_standby();
        self.is_restart_forgotten = self.is_restart_forgotten && (self.awaits_restart() || !self.is_synced());
        match self.serves() {
            true => self.is_excused &= !self.is_synced(),
            false if !self.is_excused && !self.may_have_a_gap() => {
                _ = self.went_dark.get_or_insert(self.clock)
            }
            false => {}
        }
    }

    pub fn temper(&self) -> Option<Temper> {
        self.proxy.as_ref().map(|proxy| proxy.temper)
    }

    pub fn fails_probes(&self) -> bool {
        let fails = |proxy: &Proxy| match proxy.temper {
            Temper::FailsProbesLater => self.clock > proxy.started + LATER,
            temper => temper == Temper::FailsProbes,
        };
        self.standby.is_none() && self.proxy.as_ref().is_some_and(fails)
    }

    pub fn is_synced(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| {
            proxy.synced.iter().all(Option::is_some)
                && Family::ALL.iter().all(|&family| self.rules.contains_key(&(proxy.mode, family)))
        })
    }

    pub fn mode(&self) -> Option<Mode> {
        self.proxy.as_ref().map(|proxy| proxy.mode)
    }

    /// Those of the running kube-proxy.
    pub fn live_rules(&self) -> Services {
        self.mode().and_then(|mode| self.rules.get(&(mode, Family::V4)).cloned()).unwrap_or_default()
    }

    pub fn observe(&self) -> Observation {
        let Some(Proxy { mode, pid, synced: [ipv4, ipv6], .. }) = self.proxy else {
            return Observation::Absent;
        };
        let process = Some(ProxyProcess { pid, start_ticks: 0, form: Form::Process, program: String::new() });
        Observation::Running(Box::new(KubeProxy {
            process,
            ..KubeProxy::new(mode, SyncState::PerFamily { ipv4, ipv6 })
        }))
    }

    fn undergo(&mut self, happening: Happening) {
        let running = self.proxy.as_ref().map(|proxy| proxy.pid);
        match happening {
            Happening::Restart(mode) => {
                (self.proxy, self.configured) = (None, mode);
                self.agenda.retain(|(_, one)| !matches!(one, Happening::Start(_)));
                self.schedule(self.delay, Happening::Start(mode));
            }
            Happening::Start(mode) => self.start(mode),
            Happening::Sync(pid) if running == Some(pid) => self.sync(),
            Happening::Die(pid) if running == Some(pid) => {
                self.died_at = Some(self.clock);
                if self.proxy.take().is_some_and(|proxy| proxy.temper == Temper::CrashLoops) {
                    self.schedule(Duration::from_secs(1), Happening::Start(self.configured));
                }
            }
            Happening::Sync(_) | Happening::Die(_) => {}
            Happening::ChangeBackend(service) => {
                _ = self.api.entry(service).and_modify(|backend| *backend += 1)
            }
            Happening::Create(service) => _ = self.api.entry(service).or_insert(1),
            Happening::Delete(service) => _ = self.api.remove(&service),
        }
        self.changed.extend(happening.service().filter(|_| self.is_api_watched));
        let has_synced = self.proxy.as_ref().is_some_and(|proxy| proxy.synced[0].is_some());
        if let Some(pid) = running.filter(|_| has_synced && happening.service().is_some()) {
            self.schedule(Duration::from_millis(300), Happening::Sync(pid));
        }
    }

    /// Into or out of nftables mode, it wipes the other modes' rules first.
    fn start(&mut self, mode: Mode) {
        self.rules.retain(|(of, _), _| (*of == Mode::Nftables) == (mode == Mode::Nftables));
        self.last_pid += 1;
        let (pid, temper) = (self.last_pid, self.tempers.get(&mode).copied().unwrap_or(Temper::Healthy));
        self.proxy = Some(Proxy { mode, pid, temper, started: self.clock, synced: [None; 2] });
        match temper {
            Temper::Dies | Temper::CrashLoops => {
                self.schedule(Duration::from_millis(700), Happening::Die(pid))
            }
            Temper::Hangs => {}
            _ => self.schedule(self.delay, Happening::Sync(pid)),
        }
        if temper == Temper::DiesLater {
            self.schedule(self.delay + Duration::from_millis(150) * (pid % 7) as u32, Happening::Die(pid));
        }
    }

    fn sync(&mut self) {
        let (date, Some(proxy)) = (self.now().date, &mut self.proxy) else { return };
        let services: Services = match proxy.temper {
            Temper::Misroutes => self.api.keys().map(|&service| (service, MISROUTED)).collect(),
            _ => self.api.clone(),
        };
        let families = if proxy.temper == Temper::SyncsOneFamily { 1 } else { 2 };
        for (synced, family) in proxy.synced.iter_mut().zip(Family::ALL).take(families) {
            *synced = Some(date);
            self.rules.insert((proxy.mode, family), services.clone());
        }
    }
}
