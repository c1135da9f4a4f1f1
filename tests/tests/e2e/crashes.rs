//! `kill -9` before each change that a command makes, and a reboot.

use std::{collections::BTreeSet, time::Duration};

use proxyshift_lab::{
    Backend, Capture, Host, Kernel, Lab, Proxy, RunningTraffic, Service, Traffic, eventually, is_long, tcp,
};
use serde_json::Value;

use crate::{
    handover::{Clients, assert_settled, services},
    handover_faults::serving_in_iptables_mode,
    scenes::{NEIGHBOURS, captured_in_ipvs_mode, rules},
};

/// The real servers are gone, IPVS has let go, and only the journal knows the flows.
const CARRYING: &str = "create a conntrack entry #1";
const PATIENCE: Duration = Duration::from_secs(90);

fn interrupted(node: &Host) -> Option<String> {
    node.proxyshift("inspect -o json").json()["interrupted"].as_str().map(str::to_owned)
}

/// Kills `cleanup` and `restore` at each chosen point. Repeating the one must finish it, and the other undo it.
fn crash_cleanup_and_restore(node: &Host, cleanup: &str, chosen: impl Fn(&str) -> bool) {
    let residue = || rules(node).without("nft ip kube-proxy").without("nft ip6 kube-proxy");
    let dirty = residue();
    let forth = node.crash_points(cleanup);
    let clean = residue();
    let back = node.crash_points("restore");
    assert!(clean != dirty && !clean.contains("KUBE-SERVICES"));

    for (command, points, opposite, start, end) in
        [(cleanup, forth, "restore", &dirty, &clean), ("restore", back, cleanup, &clean, &dirty)]
    {
        if command == "restore" {
            node.proxyshift(cleanup).success();
        }
        for (n, point) in points.iter().filter(|point| chosen(point)).enumerate() {
            for repeat in [true, false].into_iter().filter(|&repeat| is_long() || repeat == (n % 2 == 0)) {
                // Whether any conntrack entry has to go differs from run to run.
                assert!(node.kill_at(point, command) || point.contains("conntrack"));
                let half = residue();
                assert!(half == *start || half == *end || interrupted(node).is_some());
                if repeat {
                    node.proxyshift(command).success();
                    residue().assert_same(end);
                }
                node.proxyshift(opposite).success();
                residue().assert_same(start);
                assert_eq!(interrupted(node), None);
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_killed_cleanup_or_restore_is_finished_or_undone() {
    let lab = Lab::new();
    lab.api.create(services());
    lab.start_proxy(Proxy::mode("nftables"));
    lab.backend(Backend::Legacy).load(Capture::Iptables);
    lab.load(Capture::IpvsRules);
    lab.sh(NEIGHBOURS);
    let clients = Clients::start(&lab);
    let is_alike = |point: &str| {
        let is_later_set =
            point.contains("ipset") && !point.contains("KUBE-CLUSTER-IP") && !point.ends_with("s #2");
        is_later_set || point.contains("ip6tables") || point.contains("mangle")
    };
    crash_cleanup_and_restore(&lab, "cleanup --apply", |point| is_long() || !is_alike(point));
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root; runs with --long"]
fn long_a_killed_cleanup_or_restore_of_virtual_servers_is_finished_or_undone() {
    let node = captured_in_ipvs_mode();
    crash_cleanup_and_restore(&node, "cleanup --mode ipvs --apply", |point| {
        ["server", "address", "link", "kube-ipvs0"].iter().any(|word| point.contains(word))
    });
}

/// One direction of the handover.
struct Direction {
    command: String,
    modes: [&'static str; 2],
    points: Vec<String>,
    /// The steps that the command plans, and in which it has not been killed yet.
    unseen: BTreeSet<String>,
}

impl Direction {
    fn learn(lab: &Lab, command: String, modes: [&'static str; 2], is_thorough: bool) -> Direction {
        let planned =
            lab.proxyshift(&format!("{command} --dry-run -o json")).success().json()["planned"].take();
        let unseen: BTreeSet<String> = serde_json::from_value(planned).unwrap();
        let mut points = lab.crash_points(&command);
        assert_settled(lab, modes[1]);
        points.retain(|point| point.contains("journal") || is_thorough);
        Direction { command, modes, points, unseen }
    }

    /// Gives the mode that the node ends in. `undo` holds the commands for an unfinished handover, and for one
    /// that had not begun.
    fn crash(&mut self, lab: &Lab, point: &str, undo: Option<[&str; 2]>) -> &'static str {
        let is_killed = lab.kill_at(point, &self.command);
        let unfinished = interrupted(lab).filter(|text| text.contains("handover"));
        assert!(unfinished.is_some() || !lab.sh("nft list tables").contains("proxyshift"));
        self.unseen.retain(|step| !unfinished.iter().any(|text| text.contains(&format!("at step {step},"))));
        let has_arrived = unfinished.is_none() && (!is_killed || running(lab) == self.modes[1]);
        let (then, mode) = match undo.filter(|_| !has_arrived) {
            Some(undo) => (undo[usize::from(unfinished.is_none())], self.modes[0]),
            None => (self.command.as_str(), self.modes[1]),
        };
        lab.proxyshift(then).success();
        assert_settled(lab, mode);
        mode
    }
}

fn running(node: &Host) -> Value {
    node.proxyshift("inspect -o json").json()["mode"]["running"].take()
}

/// Moves a node to nftables mode and back, killing each move at another point. Undoing and finishing take
/// turns, so that no move is wasted.
struct Shuttle<'a> {
    lab: &'a Lab,
    exec: String,
    ways: [Direction; 2],
    /// For each way, last first: the points to come, and whether to undo after them.
    due: [Vec<(String, bool)>; 2],
    mode: &'static str,
    undoes_by_rollback: bool,
}

impl<'a> Shuttle<'a> {
    /// A thorough one takes every point both ways, and any other each journal write once.
    fn learn(lab: &'a Lab, proxy: Proxy, mode: &'static str, is_thorough: bool) -> Shuttle<'a> {
        let exec = format!("--exec '{}'", lab.restart_command(proxy));
        let ways = [
            Direction::learn(lab, format!("migrate {exec}"), [mode, "nftables"], is_thorough),
            Direction::learn(lab, format!("rollback {exec}"), ["nftables", mode], is_thorough),
        ];
        let due = [0, 1].map(|way| {
            let turns = ways[way].points.iter().enumerate().flat_map(move |(n, point)| {
                let undo = if is_thorough { vec![true, false] } else { vec![(n + way) % 2 == 0] };
                undo.into_iter().map(|undo| (point.clone(), undo))
            });
            Vec::from_iter(turns.rev())
        });
        Shuttle { lab, exec, ways, due, mode, undoes_by_rollback: false }
    }

    fn has_points_left(&self) -> bool {
        self.due.iter().any(|left| !left.is_empty())
    }

    fn crash_next(&mut self) {
        let index = usize::from(self.mode == "nftables");
        let (point, undo) = self.due[index].pop().unwrap_or(("no point".to_owned(), false));
        let undoes_migrate = undo && index == 0;
        self.undoes_by_rollback ^= undoes_migrate;
        let verb = if undoes_migrate && self.undoes_by_rollback { "rollback" } else { "abort" };
        let commands = [verb, "abort"].map(|verb| format!("{verb} {}", self.exec));
        let undo = undo.then(|| commands.each_ref().map(String::as_str));
        self.mode = self.ways[index].crash(self.lab, &point, undo);
    }

    #[track_caller]
    fn assert_killed_in_every_step(&self) {
        self.ways.iter().for_each(|way| assert_eq!(way.unseen, BTreeSet::new(), "{}", way.command));
    }
}

#[test]
#[ignore = "needs root"]
fn a_killed_migrate_or_rollback_is_finished_or_undone() {
    let lab = serving_in_iptables_mode();
    let clients = Clients::start(&lab);
    let mut shuttle = Shuttle::learn(&lab, Proxy::mode("iptables"), "iptables", is_long());
    // The handover's simulation kills it before every effect. This shows that the real ones bear it.
    for due in shuttle.due.iter_mut().filter(|_| !is_long()) {
        *due = due.iter().step_by(3).cloned().collect();
    }
    while shuttle.has_points_left() {
        shuttle.crash_next();
    }
    if is_long() {
        shuttle.assert_killed_in_every_step();
    }
    clients.lost_nothing();
}

fn quiet_proxy(mode: &str) -> Proxy {
    Proxy::mode(mode).config("ipvs: {syncPeriod: 1h}\nnodePortAddresses: [primary]")
}

/// As much as an emulated node can bear.
fn light_traffic(lab: &Lab, silence: Duration) -> RunningTraffic {
    lab.client.traffic(Traffic {
        new_per_second: 1,
        busy: 2,
        idle: 2,
        deadline: PATIENCE,
        silence,
        ..Traffic::probe()
    })
}

#[track_caller]
fn assert_kept_connections(traffic: RunningTraffic) {
    let report = traffic.stop();
    assert!(report.established > 0 && report.broken + report.new_failed == 0, "{report:#?}");
}

#[test]
#[ignore = "needs root; runs with --long"]
fn long_a_killed_move_from_or_to_ipvs_is_finished_or_undone() {
    let lab = Lab::with_ipvs();
    lab.api.create([Service::probe()]);
    lab.start_proxy(quiet_proxy("ipvs"));
    let mut shuttle = Shuttle::learn(&lab, quiet_proxy("ipvs"), "ipvs", false);
    while shuttle.has_points_left() {
        let traffic = light_traffic(&lab, Traffic::probe().silence);
        shuttle.crash_next();
        assert_kept_connections(traffic);
    }
    shuttle.assert_killed_in_every_step();
}

/// Its entry has been read by then, and must not come back as established.
#[test]
#[ignore = "needs root"]
fn a_connection_that_closes_just_before_it_leaves_ipvs_stays_closed() {
    let (lab, arm) = (Lab::with_ipvs(), "migrate --timeout 1ms");
    lab.api.create([Service::probe()]);
    lab.start_proxy(quiet_proxy("ipvs"));
    let open = || {
        let client =
            lab.client.spawn("exec bash -c 'exec 3<>/dev/tcp/10.96.0.100/80; echo open; exec sleep 999'");
        eventually("the connection is open", || !client.stdout().is_empty());
        client
    };
    let established = || {
        ["conntrack -L -p tcp -d 10.96.0.100", "cat /proc/net/ip_vs_conn"]
            .map(|list| lab.sh(list).matches("ESTABLISHED").count())
    };
    let first = open();
    let points = lab.crash_points(arm);
    let hold = &points[points.iter().position(|point| point.contains("real server")).unwrap() - 1];
    first.kill();
    lab.sh("conntrack -F");

    let (_staying, closing) = (open(), open());
    assert_eq!(established(), [2, 2]);
    let arming = lab.env("PROXYSHIFT_TERMINATE_AT", hold).spawn_proxyshift(arm);
    eventually("it pauses before the hold", || arming.stderr().contains(hold));
    closing.kill();
    arming.wait();
    lab.proxyshift("abort").success();
    assert_eq!(established(), [1, 0]);
}

#[test]
#[ignore = "needs root"]
fn flows_outlive_a_kill_while_they_leave_ipvs_and_a_reboot_replays_nothing() {
    let lab = Lab::on(Kernel::Debian);
    lab.api.create([Service::probe()]);
    lab.start_proxy(quiet_proxy("ipvs"));

    // With nobody to switch it, the node arms and disarms.
    let arm = "migrate --timeout 1ms";
    let points = match is_long() {
        false => vec![CARRYING.to_owned()],
        true => {
            let _flows = light_traffic(&lab, Traffic::probe().silence);
            let mut all = lab.crash_points(arm);
            all.truncate(all.iter().rposition(|point| point.contains("handover.flows")).unwrap() + 1);
            // The rehearsal changes only its twins, and is killed at every point outside the VM.
            all.split_off(all.iter().position(|point| point.contains("handover-journal")).unwrap())
        }
    };
    let releases_before_sigterm_ends = |command| {
        lab.env("PROXYSHIFT_TERMINATE_AT", CARRYING).proxyshift(command).success().says(CARRYING);
        assert!(
            !lab.sh("nft list tables; ls state").contains("hold")
                && !lab.path("state/handover.flows").exists()
        );
    };
    for point in points {
        // Held connections wait for the next process, and then for TCP's next try.
        let traffic = light_traffic(&lab, Duration::from_secs(300));
        assert!(lab.kill_at(&point, arm));
        if point == CARRYING {
            // The guard has died at the same point.
            let held = || lab.sh("nft list set ip proxyshift-hold flows");
            eventually("datagrams flow again", || !held().contains("udp"));
            assert!(held().contains("tcp"));
            // The agent finishes that on a thread of its own.
            releases_before_sigterm_ends("agent --standalone");
        }
        lab.proxyshift("abort").success();
        assert_kept_connections(traffic);
        let left = lab.sh("nft list tables; grep -c -- '-> .*:1F90' /proc/net/ip_vs");
        assert!(!left.contains("proxyshift") && left.ends_with("\n2\n"), "{left}");
    }

    let traffic = light_traffic(&lab, Duration::from_secs(300));
    assert!(lab.kill_at(CARRYING, arm));
    // The one that the command started dies at the same point, and must not be in this one's way.
    eventually("the guard has died", || {
        lab.sh("grep -ls 'timeout-[m]s' /proc/[0-9]*/cmdline || true").is_empty()
    });
    releases_before_sigterm_ends("guard --timeout-ms 600000 --standalone");
    lab.proxyshift("abort").success();
    assert_kept_connections(traffic);

    // kube-proxy has been switched, and both a handover and a cleanup are journalled.
    let exec = lab.restart_command(quiet_proxy("ipvs"));
    assert!(lab.kill_at("remove cleanup.journal #1", &format!("migrate --exec '{exec}'")));
    lab.reboot();
    assert_eq!(interrupted(&lab), None);
    lab.proxyshift("abort").success().says("No handover");
    lab.proxyshift("restore").exits(1).says("rebooted");
    assert_eq!(lab.sh("nft list tables"), "");

    lab.start_proxy(quiet_proxy("nftables"));
    assert_settled(&lab, "nftables");
    assert!(lab.client.ask(tcp("10.96.0.100:80").timeout(PATIENCE)).answered());
    assert_eq!(lab.proxyshift("rollback --dry-run -o json").json()["to"], "ipvs");
}
