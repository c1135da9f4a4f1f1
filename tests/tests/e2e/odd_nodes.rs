//! Nodes that lack something. Each command gives a right answer, or names what is missing.

use std::time::Duration;

use proxyshift_lab::{
    Backend, Capture, Host, Kernel, Lab, NODE_NAME, Output, Pod, Port, Proxy, Sandbox, Service, Traffic,
    eventually, is_long,
};
use serde_json::{Value, json};

use crate::{
    agent_support::{mode_label, residue, scrape, start, total},
    handover::assert_settled,
    scenes::{expect_finding, rules},
};

/// Runs `change` under traffic from each host, none of which may be lost.
#[track_caller]
fn without_loss(clients: &[(&Host, Traffic)], change: impl FnOnce()) {
    let patient = |traffic| Traffic { new_per_second: 10, deadline: Duration::from_secs(10), ..traffic };
    let running: Vec<_> = clients.iter().map(|&(host, traffic)| host.traffic(patient(traffic))).collect();
    change();
    for report in running.into_iter().map(|traffic| traffic.stop()) {
        assert!(report.new > 0 && report.new_failed + report.broken + report.udp_lost == 0, "{report:#?}");
    }
}

/// The families in which `inspect` sees a completed sync.
fn synced(node: &Host) -> Vec<&'static str> {
    let report = node.proxyshift("inspect -o json").json();
    ["ipv4", "ipv6"].into_iter().filter(|family| report["kube_proxy"]["sync"][family].is_string()).collect()
}

/// Beside a kube-proxy in nftables mode, old rules of both families are residue, and go.
#[track_caller]
fn assert_residue_goes(node: &Host) {
    node.backend(Backend::Legacy).load(Capture::IpvsRules);
    assert_ne!(node.proxyshift("inspect -o json").success().json()["residue"]["total"], 0);
    node.proxyshift("cleanup --apply").success();
    assert!(!node.dump().contains("KUBE-SERVICES") && !node.dump().contains("ipset"));
}

#[test]
#[ignore = "needs root"]
fn a_node_with_only_ipv6_moves_and_returns() {
    let lab = Lab::new();
    lab.sh(r#"for link in eth0 eth1 pod-client pod-a pod-b; do ip -4 address flush dev $link; done
              sed -i 's|"server": .*|"tls-server-name": "kubernetes", "server": "https://[fd00:50::1]:6443"|' *.kubeconfig"#);
    let address = json!([{"type": "InternalIP", "address": "fd00:50::10"}]);
    lab.api.patch(&format!("/api/v1/nodes/{NODE_NAME}/status"), json!({"status": {"addresses": address}}));
    // The API server's own Service is IPv4, so it is given to another proxy.
    let elsewhere = json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "none"}}});
    let own = "/api/v1/namespaces/default/services/kubernetes";
    eventually("the API server's Service", || lab.api.request("GET", own, None).ok());
    lab.api.patch(own, elsewhere);
    let web = Service::new("web", "fd00:96::100", &[Pod::A, Pod::B]);
    lab.api.create([web.ports(&[Port::TCP, Port::UDP]).node_port(30080)]);
    let proxy = || Proxy::mode("iptables").config("bindAddress: '::'\nclusterCIDR: fd00:244::/32");
    lab.spawn_proxy(proxy());
    eventually("a sync", || synced(&lab).contains(&"ipv6"));
    assert!(lab.proxy_metrics().is_none(), "its metrics are on ::1 alone");
    assert_eq!(lab.proxyshift("check -o json").success().json()["verdict"], "ready");

    let exec = lab.restart_command(proxy());
    let _agent = start(&lab, &format!("--node-name {NODE_NAME} --exec '{exec}'"));
    let inside = Traffic::to("[fd00:96::100]:80").with_udp("[fd00:96::100]:53");
    let clients =
        [(&lab.client, inside), (lab.node(), inside), (&lab.ext, Traffic::to("[fd00:50::10]:30080"))];
    without_loss(&clients, || {
        lab.proxyshift(&format!("migrate --exec '{exec}'")).success().says("4 of 4 frontends identical");
        assert_settled(&lab, "nftables");
        assert_residue_goes(&lab);
        lab.proxyshift("verify").success();
        let status = lab.api.ask_agent("rollback");
        assert_eq!(status["phase"], "Succeeded", "{status:#}");
    });
    assert_settled(&lab, "iptables");
    eventually("the Node's label", || mode_label(&lab) == "iptables");
    assert!(lab.ext.http_get("http://[fd00:50::10]:19249/metrics").is_some());
}

#[test]
#[ignore = "needs root"]
fn a_node_without_ipv6_moves_and_returns() {
    let lab = Lab::new();
    lab.sh("sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1");
    let address = json!([{"type": "InternalIP", "address": "192.168.50.10"}]);
    lab.api.patch(&format!("/api/v1/nodes/{NODE_NAME}/status"), json!({"status": {"addresses": address}}));
    lab.api.create([Service::probe().node_port(30080)]);
    // iptables mode is single-stack when ip6tables fails.
    let proxy = || Proxy::mode("iptables").config("clusterCIDR: 10.244.0.0/16").breaking("ip6tables");
    lab.start_proxy(proxy());
    assert_eq!(synced(&lab), ["ipv4"]);
    assert_eq!(lab.proxyshift("check -o json").success().json()["verdict"], "ready");

    let exec = lab.restart_command(proxy());
    let inside = Traffic::probe();
    let clients =
        [(&lab.client, inside), (lab.node(), inside), (&lab.ext, Traffic::to("192.168.50.10:30080"))];
    without_loss(&clients, || {
        lab.proxyshift(&format!("migrate --exec '{exec}'")).success().says("5 of 5 frontends identical");
        assert_settled(&lab, "nftables");
        assert_residue_goes(&lab);
        lab.proxyshift(&format!("rollback --exec '{exec}'")).success();
    });
    assert_settled(&lab, "iptables");
    lab.proxyshift("verify").success();
    let _agent = start(&lab, &format!("--node-name {NODE_NAME}"));
    eventually("the agent's finding", || residue(&lab) == "False");
    assert!(lab.ext.http_get("http://192.168.50.10:19249/metrics").is_some());
}

#[test]
#[ignore = "needs root"]
fn a_host_without_programs_moves_and_kube_proxys_metrics_may_be_anywhere_but_off() {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.sh("mkdir root bare; ln -s /bin/sh $(command -v proxyshift) bare");
    let bare = lab.env("PATH", lab.path("bare"));
    let run = |args: &str| bare.proxyshift(&format!("--host-root root {args}"));

    let proxy = || Proxy::mode("iptables").config("metricsBindAddress: 192.168.60.10:20249");
    lab.spawn_proxy(proxy());
    eventually("a sync", || synced(&bare).len() == 2);
    run("check -o json").success().says("the host has no nft, and needs none");
    without_loss(&[(&lab.client, Traffic::probe())], || {
        run(&format!("migrate --exec '{}'", lab.restart_command(proxy()))).success();
    });
    assert_settled(&lab, "nftables");

    // Only legacy tables need a program. Without it nothing goes, so no set or table is left half done.
    lab.load(Capture::IpvsRules);
    run("cleanup --apply").success().says("Removed");
    run("restore").success().says("Restored");
    lab.backend(Backend::Legacy).load(Capture::IpvsRules);
    let old = || rules(&lab).without(" kube-proxy ");
    let before = old();
    run("inspect").success().says("iptables-legacy");
    run("cleanup --apply").exits(1).says("iptables-legacy-restore").says("cannot be started");
    old().assert_same(&before);

    // The running one has its metrics, and the next would not.
    lab.sh("sed -i s/192.168.60.10:20249/192.168.60.99:20249/ kube-proxy.yaml");
    lab.proxyshift("check --to iptables").exits(3).says("did not open its metrics port in the twin");

    // An empty address means the default, so the metrics are off only where kube-proxy cannot listen.
    lab.spawn_proxy(Proxy::mode("nftables").config("metricsBindAddress: 192.168.60.99:10249"));
    eventually("its sync", || lab.proxy_tried_each_family());
    let before = old();
    for command in ["inspect", "check --to iptables", "cleanup --apply", "migrate --to iptables --exec false"]
    {
        lab.proxyshift(command).exits(3).says("metrics port");
    }
    let _agent = start(&lab, &format!("--node-name {NODE_NAME}"));
    eventually("the agent's doubt", || mode_label(&lab) == "nftables" && residue(&lab) == "Unknown");
    old().assert_same(&before);
}

#[test]
#[ignore = "needs root"]
fn a_user_who_is_not_root_is_told_so() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.load(Capture::Nftables);
    // The lab's own directory is closed to other users.
    node.sh("touch /run/proxyshift; mount --bind $(command -v proxyshift) /run/proxyshift
             proxyshift --state-dir /run/roots cleanup --mode nftables --apply
             install -d -m 700 -o 65534 /run/own");
    let before = node.dump();
    let nobody = "cd /; exec setpriv --reuid=65534 --regid=65534 --clear-groups /run/proxyshift";
    let mut unclear: Vec<Output> = Vec::new();
    for state in ["/run/roots", "/run/none"] {
        for command in [
            "inspect",
            "check",
            "routes",
            "verify",
            "cleanup",
            "cleanup --mode iptables --apply",
            "migrate --exec false",
            "restore",
            "abort",
        ] {
            let output = node.try_sh(&format!("{nobody} --state-dir {state} {command}"));
            let text = format!("{}{}", output.stdout, output.stderr).replace(state, "");
            if output.code != 3 || !text.contains("root") {
                unclear.push(output);
            }
        }
    }
    assert!(unclear.is_empty(), "{unclear:#?}");

    let agent = node.spawn(&format!("{nobody} --state-dir /run/own agent --standalone"));
    eventually("the agent's complaint", || agent.stderr().contains("root"));
    assert_eq!(total(&scrape(&node), "mode{"), 0.0);
    node.dump().assert_same(&before);
}

/// Unloads IPVS, and makes it and the other subsystems that a kernel may lack unloadable.
const LEAN: &str = "
    rmmod ip_vs_rr ip_vs
    printf 'install %s /bin/false\n' ip_vs ip_set nfnetlink_acct ip_tables ip6_tables >/run/lean.conf
    sed -i 's|modprobe -d|modprobe -C /run/lean.conf -d|' /run/modprobe";

#[track_caller]
fn assert_absent(report: &Value) {
    for source in ["ipset", "ipvs", "nfacct", "iptables-legacy"] {
        assert_eq!(report["sources"][source], "absent", "{source}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_lean_kernel_is_read_without_loading_a_module_and_its_gaps_are_named() {
    let node = Sandbox::on(Kernel::Debian);
    // The node's own list of built-in modules, where proxyshift looks for it.
    node.sh(
        "mkdir -p root/lib; ln -s \"$PWD/bin/kernel/lib/modules\" root/lib/modules; rmmod ip_vs_rr ip_vs",
    );
    let modules =
        || node.sh("grep -oE '^(nf_tables|ip_set|ip_vs|nfnetlink_acct|ip6?_tables) ' /proc/modules || true");
    assert_eq!(modules(), "");
    let report = node.proxyshift("--host-root root inspect -o json").success().json();
    assert_eq!((modules(), &report["sources"]["nf_tables"]), (String::new(), &json!("absent")));
    assert_absent(&report);

    // From here on no module loads, and there is no list: the kernel itself is asked.
    node.sh("nft 'table ip kube-proxy { chain services { }; }'; echo 1 >/proc/sys/kernel/modules_disabled
             echo >/proc/sys/kernel/modprobe");
    assert_absent(&node.proxyshift("inspect -o json").success().json());
    for (mode, needed) in
        [("nftables", &["nft_chain_nat", "nft_numgen"][..]), ("ipvs", &["ip_vs_rr", "ip_set_hash_ip"])]
    {
        let fix =
            expect_finding(&node, &format!("--to {mode}"), "kernel-features", "block")["fix"].to_string();
        assert!(needed.iter().all(|module| fix.contains(module)), "{fix}");
    }
    node.proxyshift("cleanup --mode iptables,ipvs,nftables --apply").success().says("Removed 1 object");
    node.proxyshift("restore").success().says("Restored 1 object");
    drop(node);

    if is_long() {
        move_on_a_lean_kernel();
    }
}

fn move_on_a_lean_kernel() {
    let lab = Lab::on(Kernel::Debian);
    lab.sh(LEAN);
    lab.api.create([Service::probe()]);
    let proxy = || Proxy::mode("iptables").breaking("modprobe");
    lab.start_proxy(proxy());
    // The first check loads modules, which in the VM takes longer than a handshake may wait.
    lab.proxyshift("check").success();
    let exec = lab.restart_command(proxy());
    without_loss(&[(&lab.client, Traffic::to("10.96.0.100:80"))], || {
        lab.proxyshift(&format!("migrate --exec '{exec}'")).success();
    });
    assert_settled(&lab, "nftables");
    assert_absent(&lab.proxyshift("inspect -o json").json());
}
