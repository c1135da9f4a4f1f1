//! Changes under neighbours, disks and kube-proxies that misbehave.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use proxyshift_lab::{Backend, Lab, Pod, Port, Proxy, Service, Signal, Traffic, eventually, seeds, tcp};
use serde_json::json;

use crate::{
    handover::{Clients, assert_settled, services},
    handover_faults::{arm, serving_in_iptables_mode, switch},
    scenes::overlong_service,
};

/// Raises its flag however the scope ends.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs root"]
fn services_and_a_neighbours_rules_change_throughout() {
    let lab = serving_in_iptables_mode();
    lab.api.create([Service::new("restless", "10.96.0.50", &[Pod::A])]);
    let clients = Clients::start(&lab);
    let exec = format!("--exec '{}'", lab.restart_command(Proxy::mode("iptables")));
    // So long a chain changes during each listing. It grows at both ends by turns.
    lab.sh("{ echo 'table ip busy { chain growing {'; yes counter | head -4000; echo '}; }'; } | nft -f -");
    let neighbour = lab.spawn(
        "n=4000; set -- add insert
        while [ ! -e stop ]; do
            sleep 0.01; [ -e pause ] && continue
            nft $1 rule ip busy growing counter || exit; n=$((n + 1)); set -- $2 $1; echo $n >sent
        done",
    );
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for n in (0_usize..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                let endpoints: [&[Pod]; 5] =
                    [&[Pod::A], &[Pod::B], &[Pod::Remote], &[Pod::A, Pod::Remote], &[]];
                lab.api.set_endpoints("restless", endpoints[random.usize(..endpoints.len())]);
                lab.api.create([Service::new(
                    &format!("brief-{n}"),
                    &format!("10.96.1.{}", 1 + n % 250),
                    &[Pod::B],
                )]);
                n.checked_sub(3).inspect(|old| lab.api.delete_service(&format!("brief-{old}")));
                thread::sleep(Duration::from_millis(200));
            }
        });
        for _ in seeds(1) {
            for (command, mode) in [("migrate", "nftables"), ("rollback", "iptables")] {
                println!("{}", lab.proxyshift(&format!("{command} {exec}")).success().stdout);
                // The nft program starts again at every commit, and would never finish.
                lab.write("pause", "");
                assert_settled(&lab, mode);
                lab.sh("rm pause");
            }
        }
    });
    lab.write("stop", "");
    neighbour.wait().success();
    let sent = lab.sh("cat sent");
    assert!(sent.trim().parse::<u32>().unwrap() >= 4050, "{sent}");
    assert_eq!(lab.sh("nft list table ip busy | grep -c counter"), sent);
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root"]
fn a_flushed_ruleset_a_restart_by_someone_else_and_a_held_xtables_lock_break_no_connection() {
    let lab = Lab::new();
    lab.api.create(services());
    let legacy = || Proxy::mode("iptables").backend(Backend::Legacy);
    lab.start_proxy(legacy());
    let clients = Clients::start(&lab);

    let migration = arm(&lab, "");
    lab.start_proxy(legacy());
    lab.api.create([Service::new("late", "10.96.0.50", &[Pod::A])]);
    eventually("the standby follows the new process", || {
        lab.sh("nft list table ip proxyshift").contains("10.96.0.50")
    });
    clients.lost_nothing();

    // Only the standby serves. While it is gone a handshake with a ClusterIP waits.
    let open = lab.client.traffic(Traffic {
        new_per_second: 0,
        deadline: Duration::from_secs(60),
        ..Traffic::probe()
    });
    lab.stop_proxy();
    lab.sh("for tool in iptables-legacy ip6tables-legacy; do $tool -t nat -F KUBE-SERVICES; done");
    thread::scope(|scope| {
        migration.signal(Signal::SIGSTOP);
        lab.sh("nft flush ruleset");
        let early = scope.spawn(|| lab.client.ask(tcp("10.96.0.21:80").timeout(Duration::from_secs(60))));
        eventually("the untranslated entry", || {
            lab.sh("conntrack -L -d 10.96.0.21 2>/dev/null").contains("SYN_SENT")
        });
        migration.signal(Signal::SIGCONT);
        assert!(early.join().unwrap().answered());
    });

    let report = open.stop();
    assert!(report.established > 0 && report.broken == 0, "{report:#?}");

    let clients = Clients::start(&lab);
    let holder = lab.spawn("exec 9>$XTABLES_LOCKFILE; flock 9; echo held; exec sleep 600");
    eventually("the lock is held", || holder.stdout().contains("held"));
    lab.spawn_proxy(Proxy::mode("nftables"));
    eventually("the removal waits for the lock", || {
        lab.try_sh("grep -qsa 'legacy-restore.--noflush' /proc/[0-9]*/cmdline --exclude=/proc/$$/cmdline")
            .code
            == 0
    });
    lab.sh("nft delete table ip6 proxyshift");
    eventually("the standby is back", || lab.sh("nft list tables").contains("ip6 proxyshift\n"));
    assert!(!migration.stdout().contains("left for later"), "{}", migration.stdout());
    holder.kill();
    migration.wait().success();
    assert_settled(&lab, "nftables");
    clients.lost_nothing_but_time();
}

#[test]
#[ignore = "needs root"]
fn a_crash_loop_a_full_disk_and_a_torn_journal_each_end_in_one_mode() {
    let lab = serving_in_iptables_mode();
    lab.sh("mkdir state; mount -t tmpfs -o mode=700,size=4m none state");
    let clients = Clients::start(&lab);
    let fails = |forth: &str, cause: &str| {
        lab.proxyshift(&format!("migrate {}", switch(&lab, forth))).exits(1).says(cause);
        assert_settled(&lab, "iptables");
    };
    let crashing = lab.restart_command(Proxy::mode("nftables").breaking("nft"));
    fails(&format!("for n in 1 2 3 4 5; do {crashing}; sleep 0.3; done"), "ended: kube-proxy ");

    // First in the middle, and then from the start.
    let fill = "cat /dev/zero >state/ballast 2>/dev/null";
    fails(&format!("{fill}; {}", lab.restart_command(Proxy::mode("nftables"))), "No space left");
    let pid = lab.proxy_pid();
    lab.sh("rm state/ballast");
    let armed = arm(&lab, "");
    lab.try_sh(fill);
    lab.proxyshift("abort").success().says("turned back");
    armed.wait().exits(1).says("aborted");
    lab.try_sh(&fill.replace('>', ">>"));
    fails("true", "No space left");
    assert_eq!(lab.proxy_pid(), pid);
    lab.sh("rm state/ballast");

    // The standby is all that serves, and nothing says any more what it is for.
    arm(&lab, "").kill();
    lab.stop_proxy();
    lab.sh("kube-proxy --cleanup; truncate -s 60 state/handover.journal; echo torn >state/cleanup.journal");
    lab.proxyshift("inspect").says("damaged");
    lab.proxyshift("abort").exits(3).says("goes on serving");
    lab.api.create([overlong_service()]);
    lab.spawn_proxy(Proxy::mode("nftables"));
    eventually("IPv6 alone has synced", || {
        lab.proxyshift("inspect -o json").json()["kube_proxy"]["sync"]["ipv6"].is_string()
    });
    lab.proxyshift("abort").exits(3).says("goes on serving");
    lab.api.delete_service(&"l".repeat(63));
    lab.wait_for_proxy();
    lab.proxyshift("abort").success().says("Removing the standby");
    lab.proxyshift("cleanup --apply").success();
    assert_settled(&lab, "nftables");
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root"]
fn a_pod_on_the_hosts_network_answers_at_its_services_own_address_and_port() {
    let lab = Lab::new();
    let ingress = Service::new("ingress", "10.96.0.50", &[]).endpoint("192.168.50.10");
    let ingress =
        ingress.ports(&[Port { port: 8080, ..Port::TCP }]).spec(json!({"externalIPs": ["192.168.50.10"]}));
    lab.api.create([Service::probe(), ingress]);
    let _pod = lab.serve_echo("ingress", &["192.168.50.10"]);
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Nft));
    let is_answered = || lab.ext.ask(tcp("192.168.50.10:8080")).answered();
    assert!(is_answered());
    let migration = arm(&lab, "");
    assert!(lab.sh("nft list tables").contains("proxyshift-fence") && is_answered());
    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
    assert!(is_answered());
}

#[test]
#[ignore = "needs root"]
fn a_flush_of_the_only_nat_rules_refuses_nobody_and_breaks_no_connection() {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Nft));
    let migration = arm(&lab, "");
    lab.api.create([Service::new("late", "10.96.0.50", &[Pod::A]).node_port(30050)]);
    let ask = || lab.ext.ask(tcp("192.168.50.10:30050").timeout(Duration::from_secs(60)));
    eventually("the standby has it", || lab.sh("nft list table ip proxyshift").contains("30050"));
    let open = Traffic { new_per_second: 0, deadline: Duration::from_secs(60), ..Traffic::probe() };
    let open = lab.client.traffic(open);
    lab.stop_proxy();

    migration.signal(Signal::SIGSTOP);
    lab.sh("nft flush ruleset; nft 'table ip seen { chain in { type filter hook input priority 0; tcp dport 30050 counter; }; }'");
    thread::scope(|scope| {
        let early = scope.spawn(ask);
        eventually("the handshake is repeated or refused", || {
            let seen = lab.sh("nft list table ip seen");
            early.is_finished() || !(seen.contains("packets 0 ") || seen.contains("packets 1 "))
        });
        migration.signal(Signal::SIGCONT);
        assert!(early.join().unwrap().answered());
    });
    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
    let report = open.stop();
    assert!(report.established > 0 && report.broken == 0, "{report:#?}");
    assert_settled(&lab, "nftables");
}
