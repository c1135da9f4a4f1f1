//! The traffic probes, against real kube-proxy. The pods' commands are real, and their kubelet is a stand-in.

use std::{collections::BTreeSet, time::Duration};

use proxyshift_lab::{Kubelet, Lab, Output, Proxy, Service, eventually, eventually_within};
use serde_json::{Value, json};

use crate::{agent_support::MANIFEST, handover::assert_settled};

const VERIFY: &str = "verify --image proxyshift:lab";
const SERVICES: &str = "/api/v1/namespaces/proxyshift-verify/services";

/// The probes with that status, as `id/family`.
fn with_status(output: &Output, status: &str) -> BTreeSet<String> {
    let report = output.json();
    let probes = report["probes"].as_array().unwrap().iter().filter(|probe| probe["status"] == status);
    let name = |probe: &Value| {
        format!("{}/{}", probe["id"].as_str().unwrap(), probe["family"].as_str().unwrap_or(""))
    };
    probes.map(name).collect()
}

fn assert_passes(output: Output, skipped: &[&str]) {
    let output = output.success();
    let skipped = skipped.iter().flat_map(|id| ["IPv4", "IPv6"].map(|family| format!("{id}/{family}")));
    let skipped = BTreeSet::from_iter(skipped);
    assert_eq!(with_status(&output, "skipped"), skipped, "{}", output.stdout);
    assert_eq!(with_status(&output, "pass").len(), 42 - skipped.len(), "{}", output.stdout);
}

fn fixture_count(lab: &Lab) -> usize {
    let listed = lab.api.kubectl("get -n proxyshift-verify services,endpointslices,pods,jobs -o name");
    listed.success().stdout.lines().count()
}

fn description(lab: &Lab) -> Value {
    let services = lab.api.get(SERVICES);
    let mut services = services["items"].as_array().unwrap().iter();
    let text = services
        .find_map(|service| service["metadata"]["annotations"]["proxyshift.dev/description"].as_str());
    serde_json::from_str(text.unwrap()).unwrap()
}

#[test]
#[ignore = "needs root"]
fn the_suite_passes_in_iptables_mode_and_leaves_nothing_even_if_killed() {
    let lab = Lab::new();
    let mut kubelet = Kubelet::new(&lab);
    lab.start_proxy(Proxy::mode("iptables"));
    assert_passes(kubelet.proxyshift(&format!("{VERIFY} -o json")), &[]);
    assert_eq!(fixture_count(&lab), 0);

    let targets = "--target http://127.0.0.1:10249/healthz --target tcp://127.0.0.1:9";
    // One target fails, and with it the verdict.
    let junit = kubelet.proxyshift(&format!("{VERIFY} {targets} -o junit")).exits(1).stdout;
    assert!(junit.contains("tests=\"45\" failures=\"2\"") && junit.contains("127.0.0.1:10249"), "{junit}");

    let killed = lab.spawn_proxyshift(VERIFY);
    eventually("the pods to be made", || fixture_count(&lab) >= 16);
    killed.kill();
    let _controllers = lab.ext.spawn(
        "exec kube-controller-manager --kubeconfig=$KUBECONFIG --leader-elect=false --secure-port=0 \
         --controllers=job,ttl-after-finished,garbagecollector",
    );
    // In place of waiting five minutes.
    let sooner = r#"--type=merge -p '{"spec":{"activeDeadlineSeconds":1}}'"#;
    let job = lab.api.kubectl("get -n proxyshift-verify jobs -o name").success().stdout;
    lab.api.kubectl(&format!("patch -n proxyshift-verify {} {sooner}", job.trim())).success();
    eventually("the cluster to remove the fixtures", || fixture_count(&lab) == 0);
}

#[test]
#[ignore = "needs root"]
fn the_suite_passes_in_ipvs_mode() {
    let lab = Lab::with_ipvs();
    let mut kubelet = Kubelet::new(&lab);
    lab.start_proxy(Proxy::mode("ipvs"));
    lab.api.apply(MANIFEST);
    // An emulated kube-proxy follows a change too slowly for the two probes that make one. The agent skips those.
    let agent = lab.env("KUBECONFIG", lab.api.kubeconfig_for("proxyshift", "proxyshift"));
    kubelet.proxyshift(&format!("{VERIFY} --keep 1h"));
    let output = eventually_within(Duration::from_secs(180), "kube-proxy to catch up", || {
        let output = agent.proxyshift("verify -o json");
        println!("exit code {}: {}{}", output.code, output.stdout, output.stderr);
        Some(output).filter(|output| output.code == 0)
    });
    assert_passes(output, &["affinity-expiry", "endpoint-change", "prefer-same-zone"]);
}

/// Each fault is a probe, a chain of ours that runs before kube-proxy's, and a rule for it. `@name` stands
/// for a fixture's ClusterIP.
const FAULTS: [&[(&str, &str, &str)]; 2] = [
    &[
        ("cluster-ip-udp", "arriving", "ip daddr @all ip protocol udp drop"),
        ("hairpin", "arriving", "ip saddr 10.244.0.3 ip daddr @single drop"),
        ("external-ip", "arriving", "ip daddr 198.19.0.0/16 drop"),
        ("source-ranges", "arriving", "counter; flush map ip kube-proxy firewall-ips"),
        ("internal-local", "first", "ip daddr @local dnat to 10.244.1.2"),
        ("external-local", "leaving", "meta l4proto tcp ct original proto-dst LOCAL_PORT masquerade"),
        ("health-check", "arriving", "iifname eth0 tcp dport HEALTH_PORT drop"),
        ("no-endpoints", "arriving", "ip daddr @empty drop"),
        ("no-local-endpoints", "first", "ip daddr @elsewhere dnat to 10.244.1.2"),
        (
            "affinity",
            "first",
            "ip daddr @sticky dnat to numgen inc mod 2 map { 0: 10.244.0.3, 1: 10.244.1.2 }",
        ),
        ("affinity-expiry", "first", "ip daddr @brief dnat to 10.244.1.2"),
        ("affinity-expiry", "own", "ip daddr @brief dnat to 10.244.1.2"),
        ("prefer-same-zone", "first", "ip daddr @zoned dnat to 10.244.1.2"),
        ("endpoint-change", "first", "ip daddr @moving dnat to 10.244.0.3"),
    ],
    &[
        ("cluster-ip-tcp", "first", "ip daddr @all ip protocol tcp dnat to 10.244.0.3"),
        ("cluster-ip-host", "own", "ip daddr @all drop"),
        ("headless-dns headless-dns/IPv6", "arriving", "ip daddr 10.96.0.10 drop"),
        ("same-node", "arriving", "ip saddr 10.244.0.4 ip daddr @single drop"),
        ("node-port", "own", "tcp dport NODE_PORT drop"),
        // Straight to one backend, and not masqueraded.
        ("masquerade node-port-outside", "first", "tcp dport NODE_PORT dnat to 10.244.0.3:19250"),
        ("load-balancer source-ranges", "arriving", "ip daddr 198.18.0.0/16 drop"),
    ],
];

#[test]
#[ignore = "needs root"]
fn the_suite_passes_in_nftables_mode_and_each_probe_fails_for_its_own_fault() {
    let lab = Lab::new();
    let mut kubelet = Kubelet::new(&lab);
    lab.start_proxy(Proxy::mode("nftables"));
    assert_passes(kubelet.proxyshift(&format!("{VERIFY} --keep 1h -o json")), &[]);
    let services = description(&lab)["services"].take();
    for faults in FAULTS {
        let mut rules = "table ip faults {
                chain arriving { type filter hook prerouting priority -300; }
                chain first { type nat hook prerouting priority -150; }
                chain own { type nat hook output priority -150; }
                chain leaving { type nat hook postrouting priority 50; }
            }\n"
        .to_owned();
        for (_, chain, rule) in faults {
            rules += &format!("add rule ip faults {chain} {rule}\n");
        }
        for (name, service) in services.as_object().unwrap() {
            rules =
                rules.replace(&format!("@{name}"), service["cluster_ips"][0].as_str().unwrap_or_default());
        }
        let rules = rules
            .replace("NODE_PORT", &services["all"]["node_port"].to_string())
            .replace("LOCAL_PORT", &services["local"]["node_port"].to_string())
            .replace("HEALTH_PORT", &services["local"]["health_port"].to_string());
        lab.run(&["nft", "-f", "-"], &rules).success();
        lab.try_sh("conntrack -D -p udp");
        let output = lab.proxyshift("verify -o json").exits(1);
        let expected = faults
            .iter()
            .flat_map(|fault| fault.0.split(' '))
            .map(|id| if id.contains('/') { id.to_owned() } else { format!("{id}/IPv4") });
        assert_eq!(with_status(&output, "fail"), expected.collect(), "{}", output.stdout);
        lab.sh("nft delete table ip faults");
    }
    lab.proxyshift("verify --remove-fixtures").success();
    assert_eq!(fixture_count(&lab), 0);
}

#[test]
#[ignore = "needs root"]
fn a_move_that_breaks_only_pod_traffic_is_rolled_back_by_the_probes() {
    let lab = Lab::new();
    let mut kubelet = Kubelet::new(&lab);
    lab.api.create([Service::probe()]);
    lab.api.apply(MANIFEST);
    // Every new connection to a Service is marked, so iptables mode's own rules let it through.
    let config = "iptables: {masqueradeAll: true}\nnftables: {masqueradeAll: true}";
    let proxy = || Proxy::mode("iptables").config(config);
    lab.start_proxy(proxy());
    lab.sh("iptables -P FORWARD DROP");
    kubelet.proxyshift(&format!("{VERIFY} --keep 1h"));

    // With the agent's rights, which cannot make a pod.
    let agent = lab.env("KUBECONFIG", lab.api.kubeconfig_for("proxyshift", "proxyshift"));
    let migrate = format!("migrate --to nftables --exec '{}' -o json", lab.restart_command(proxy()));
    agent.proxyshift(&migrate).exits(1).says("forward-policy");
    let report = agent.proxyshift(&format!("{migrate} --waive forward-policy")).exits(1).json();
    assert_eq!(report["phase"], json!("RolledBack"), "{report:#}");
    assert!(report["message"].as_str().unwrap().contains("probes that passed before fail"), "{report:#}");
    assert_settled(&lab, "iptables");

    lab.sh("iptables -P FORWARD ACCEPT");
    let report = agent.proxyshift(&migrate).success().json();
    let after = report["probes_after"].as_array().unwrap();
    assert_eq!(after.iter().filter(|probe| probe["status"] == "pass").count(), 28, "{report:#}");
    assert_settled(&lab, "nftables");
    let signals = report["signals"].as_array().unwrap();
    assert!(
        signals.iter().any(|signal| signal["name"] == "hairpin" && signal["verdict"] == "pass"),
        "{report:#}"
    );

    // Fixtures that are lost in the middle of a move are no reason to undo it.
    let restart = lab.restart_command(proxy());
    for (to, loss) in [
        ("iptables", "ip route add blackhole 10.244.1.2"),
        ("nftables", "proxyshift verify --remove-fixtures"),
    ] {
        let moved = lab.proxyshift(&format!("migrate --to {to} --exec '{loss}; {restart}'"));
        let moved = moved.success();
        assert!(format!("{}{}", moved.stdout, moved.stderr).contains("passed before, and cannot be run"));
    }
}
