//! The lab itself: the other tests are only as good as its instruments.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use nix::{sys::signal::killpg, unistd::Pid};
use proxyshift_lab::{
    Backend, Capture, Lab, Pod, Proxy, Reply, Sandbox, Service, Signal, Traffic, eventually, provision, tcp,
    udp,
};

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_dump_shows_rules_and_their_order_but_not_counters_or_seeds() {
    let [one, two] = [(); 2].map(|()| Sandbox::new());
    assert!(one.dump().is_empty(), "{}", one.dump());
    for sandbox in [&one, &two] {
        sandbox.backend(Backend::Legacy).load(Capture::Iptables);
        sandbox.load(Capture::IpvsRules);
        sandbox.load(Capture::Nftables);
    }
    assert_eq!(one.ask(tcp("127.0.0.1:9")), Reply::Refused);
    let dump = one.dump();
    dump.assert_same(&two.dump());
    for fact in [
        "ip6tables-legacy nat -A KUBE-MARK-MASQ -j MARK",
        "iptables-nft filter :KUBE-IPVS-FILTER -",
        "nft ip6 kube-proxy chain services: ",
        "ipset add KUBE-CLUSTER-IP 10.96.0.10,udp:53",
        "nfacct localhost_nps_accepted_pkts",
    ] {
        assert!(dump.contains(fact), "{fact} is not in {dump:?}");
    }

    one.sh("iptables-legacy -A INPUT -s 192.0.2.1; iptables-legacy -A INPUT -s 192.0.2.2");
    two.sh("iptables-legacy -A INPUT -s 192.0.2.2; iptables-legacy -A INPUT -s 192.0.2.1");
    assert_ne!(one.dump(), two.dump());
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_ipvs_capture_loads() {
    let sandbox = Sandbox::with_ipvs();
    sandbox.load(Capture::Ipvs);
    let dump = sandbox.dump();
    assert!(dump.contains("ipvs -A -t 10.96.0.11:80 -s rr"), "{dump}");
    assert!(dump.contains("link kube-ipvs0 10.96.0.11/32"), "{dump}");
    sandbox.sh("iptables -P INPUT DROP");
    sandbox.try_sh("echo reachable; exit 7").exits(7).says("reachable");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn nothing_outlives_a_killed_or_interrupted_test() {
    const NAME: &str = "lab::nothing_outlives_a_killed_or_interrupted_test";
    if std::env::var_os("LAB_VICTIM").is_some() {
        let sandbox = Sandbox::new();
        let namespace = sandbox.sh("ip netns add extra; setsid sleep 600 & readlink /proc/self/ns/pid");
        println!("\nvictim {} {}", sandbox.dir().display(), namespace.trim());
        sandbox.sh("sleep 600");
    }
    for signal in [Signal::SIGKILL, Signal::SIGINT] {
        // A run in the background inherits an ignored SIGINT.
        let mut victim = Command::new("env");
        victim.arg("--default-signal=INT").arg(std::env::current_exe().unwrap());
        victim.args([NAME, "--exact", "--ignored", "--nocapture"]).env("LAB_VICTIM", "1");
        let mut victim = victim.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines().map(Result::unwrap);
        let line = lines.find_map(|line| line.strip_prefix("victim ").map(str::to_owned)).unwrap();
        let (dir, namespace) = line.split_once(' ').unwrap();
        let members = || {
            let links = fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("ns/pid"));
            links.filter(|link| fs::read_link(link).is_ok_and(|target| target == Path::new(namespace)))
        };
        // Held open, so that another test's namespace cannot get its number.
        let _namespace = members().find_map(|link| fs::File::open(link).ok()).unwrap();
        assert!(Path::new(dir).exists() && !Path::new("/run/netns/extra").exists());

        killpg(Pid::from_raw(victim.id().try_into().unwrap()), signal).unwrap();
        victim.wait().unwrap();
        eventually("its processes and files are gone", || members().count() == 0 && !Path::new(dir).exists());
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn services_answer_every_host_through_each_release_of_kube_proxy() {
    let lab = Lab::new();
    lab.api.create(Service::rich().into_iter().chain(Service::fillers(20)));
    for release in provision::OLDER_RELEASES {
        lab.start_proxy(Proxy::mode("iptables").release(release));
        assert!(lab.proxy_log().contains(&format!("v{release}")));
        assert_eq!(lab.client.ask(tcp("10.96.0.12:80")).backend(), Some("a"));
    }
    lab.env("PROXYSHIFT_MODE", "nftables").sh(&lab.restart_command(Proxy::mode("")));
    lab.wait_for_proxy();
    assert_eq!(lab.http_get("http://127.0.0.1:10249/proxyMode"), Some((200, "nftables".into())));
    assert!(lab.dump().contains("10.96.1.20"));

    for host in [&lab.client, lab.node(), &lab.ext] {
        for question in [tcp("10.96.0.12:80"), udp("10.96.0.10:53"), tcp("[fd00:96::26]:80")] {
            let reply = host.ask(question);
            assert!(reply.answered(), "{question:?}: {reply:?}");
        }
    }
    assert_eq!(lab.client.ask(tcp("10.96.0.12:80")).source(), Pod::Client.ipv4().parse().ok());
    assert_eq!(lab.ext.ask(tcp("192.168.50.10:30081")).backend(), Some("remote"));
    assert_eq!(lab.client.ask(tcp("10.96.0.22:80")), Reply::Refused);
    assert_eq!(lab.client.ask(tcp("10.96.0.20:80").timeout(Duration::from_millis(300))), Reply::Timeout);

    lab.api.set_endpoints("single", &[Pod::B]);
    eventually("b answers", || lab.client.ask(tcp("10.96.0.12:80").source_port(4000)).backend() == Some("b"));
    lab.stop_proxy();
    assert_eq!(lab.proxy_metrics(), None);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn traffic_counts_what_is_lost_and_nothing_else() {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("nftables"));
    let traffic =
        Traffic { streamed: 2, half_closed: 2, deadline: Duration::from_secs(5), ..Traffic::probe() };

    let brief = Traffic { limit: Some(Duration::from_secs(1)), ..traffic };
    for running in [&lab.client, lab.node(), &lab.ext].map(|host| host.traffic(brief)) {
        let report = running.wait();
        assert!(report.new > 0 && report.udp_sent > 0 && report.longest_pause_seconds > 0.0, "{report:?}");
        assert_eq!((report.established, report.udp_backends), (20, 1), "{report:?}");
        assert_eq!((report.new_failed, report.broken, report.udp_lost), (0, 0, 0), "{report:?}");
    }

    let running = lab.client.traffic(traffic);
    lab.sh("iptables -A FORWARD -p tcp -j REJECT --reject-with tcp-reset; iptables -A FORWARD -j REJECT");
    eventually("a new connection is rejected", || {
        lab.sh("iptables -C FORWARD -p tcp --syn 2>/dev/null || iptables -I FORWARD -p tcp --syn; iptables-save -c")
            .lines()
            .any(|line| line.contains("SYN") && !line.starts_with("[0:"))
    });
    let report = running.stop();
    assert_eq!(report.broken, 20, "{report:?}");
    assert!(report.new_failed > 0 && report.udp_lost > 0, "{report:?}");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_question_put_before_the_rules_costs_later_traffic_nothing() {
    let lab = Lab::new();
    // So few ports that the traffic would meet those of the questions.
    lab.client.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40399'");
    // Another Service's rule, without which the node would track no connection.
    lab.sh("iptables -t nat -A PREROUTING -d 10.96.0.1 -j DNAT --to 10.244.0.3");
    for _ in 0..40 {
        assert!(!lab.client.ask(tcp("10.96.0.100:80").timeout(Duration::from_millis(10))).answered());
    }
    assert!(lab.sh("conntrack -L -d 10.96.0.100 -p tcp --state SYN_SENT").lines().count() > 20);

    lab.sh("iptables -t nat -A PREROUTING -d 10.96.0.100 -p tcp -j DNAT --to 10.244.0.3:8080");
    let brief = Traffic {
        busy: 0,
        idle: 0,
        deadline: Duration::from_secs(5),
        limit: Some(Duration::from_secs(1)),
        ..Traffic::to("10.96.0.100:80")
    };
    let report = lab.client.traffic(brief).wait();
    assert!(report.new > 0 && report.new_failed == 0, "{report:?}");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_api_server_enforces_rbac_and_keeps_its_objects_over_a_restart() {
    let lab = Lab::new();
    lab.api.apply("apiVersion: v1\nkind: ServiceAccount\nmetadata: {name: nobody}\n");
    let nobody = lab.env("KUBECONFIG", lab.api.kubeconfig_for("default", "nobody"));
    nobody.try_sh("kubectl get nodes").exits(1).says("Forbidden");
    nobody.try_sh("kubectl auth whoami").success().says("node1");

    lab.api.annotate("example.com/note", "a \"quoted\"\nvalue \\ é");
    lab.api.stop();
    assert_eq!(lab.api.request("GET", "/readyz", None).status, 0);
    lab.api.start();
    assert_eq!(lab.api.annotation("example.com/note").as_deref(), Some("a \"quoted\"\nvalue \\ é"));
}
