//! Residue in iptables-legacy, after a switch to nftables, and its removal by the agent.

use super::Narrator;
use crate::{Backend, Dump, Host, Lab, NODE_NAME, Pod, Process, Proxy, Service, Traffic, eventually, tcp};

const SHOP: &str = "10.96.0.100:80";
const SHOP_IPV6: &str = "[fd00:96::100]:80";
const ADMIN_IP: &str = "10.96.0.50";
const ADMIN: &str = "10.96.0.50:80";
const ADMIN_NODE_PORT: &str = "192.168.50.10:30050";
const METRICS: &str = "http://127.0.0.1:19249/metrics";

pub fn play(narrator: &mut Narrator) {
    narrator.step(
        "Start a cluster",
        "A real etcd and kube-apiserver, one node, and three pods: a client and the servers a and b.
         All of it lives in namespaces of its own, so this machine's network is not touched.",
    );
    let lab = &Lab::new();
    lab.api.create([
        Service::new("shop", "10.96.0.100", &[Pod::A, Pod::B]).dual_stack(),
        Service::new("old-admin", ADMIN_IP, &[Pod::A]).node_port(30050),
    ]);
    kubectl(narrator, lab, "get services");

    run_iptables_mode(narrator, lab);
    switch_to_nftables(narrator, lab);
    delete_a_service(narrator, lab);
    let agent = start_the_agent(narrator, lab);
    clean_up(narrator, lab);
    scrape(narrator, lab);
    agent.stop().success();
}

fn run_iptables_mode(narrator: &mut Narrator, lab: &Lab) {
    narrator.step(
        "Run kube-proxy in iptables mode",
        "kube-proxy turns Services into kernel rules. Linux has two separate stores for iptables rules,
         legacy and nft, and this kube-proxy writes to legacy. A network plugin has a rule there too.",
    );
    lab.sh("iptables-legacy -t nat -A POSTROUTING -o wan0 -m comment --comment network-plugin -j MASQUERADE");
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    answers(narrator, &lab.client, "shop answers a pod", SHOP);
    answers(narrator, &lab.client, "old-admin answers a pod", ADMIN);
}

fn switch_to_nftables(narrator: &mut Narrator, lab: &Lab) {
    narrator.step(
        "Switch kube-proxy to nftables mode, the stock way",
        "The new kube-proxy removes the old rules when it starts. But this one sees only the nft store,
         as after a change of image or host, so it finds nothing to remove and reports no error.",
    );
    lab.start_proxy(Proxy::mode("nftables").backend(Backend::Nft));
    let page = |url| lab.http_get(url).unwrap_or_default();
    let (mode, health) =
        (page("http://127.0.0.1:10249/proxyMode").1, page("http://127.0.0.1:10256/healthz").0);
    let seen = format!("mode {mode}, /healthz {health}");
    narrator.claim(mode == "nftables" && health == 200, "kube-proxy says all is well", seen);
    let left = old_rules(&lab.dump());
    narrator.claim(left > 0, "the old rules are still in the kernel", format!("{left} for Services"));
}

fn delete_a_service(narrator: &mut Narrator, lab: &Lab) {
    narrator.step(
        "Delete a Service",
        "kube-proxy takes old-admin out of its nftables rules. Nobody updates the old rules any more,
         so they go on sending its traffic to a pod's address, whoever has that address by now.",
    );
    kubectl(narrator, lab, "delete service old-admin");
    eventually("kube-proxy has dropped old-admin", || {
        !lab.dump().matching("nft ip kube-proxy").contains(ADMIN_IP)
    });
    answers(narrator, &lab.client, "the DELETED Service still answers a pod", ADMIN);
    answers(narrator, &lab.ext, "its NodePort is still open to the outside", ADMIN_NODE_PORT);
}

fn start_the_agent(narrator: &mut Narrator, lab: &Lab) -> Process {
    narrator.step(
        "Ask proxyshift what is on the node",
        "inspect reads the kernel and changes nothing. Then the agent starts, with only the rights that
         deploy/proxyshift.yaml gives it. (This lab has no kubelet, so it runs as a plain process.)",
    );
    narrator.show("proxyshift inspect", &lab.proxyshift("inspect").success().stdout);
    let report = lab.proxyshift("inspect -o json").success().json();
    let catching = report["residue"]["catching"].as_u64().unwrap_or(0);
    let seen = format!("{catching} of {} objects", report["residue"]["total"]);
    narrator.claim(catching > 0, "it finds residue that still catches packets", seen);

    lab.api.apply(include_str!("../../../deploy/proxyshift.yaml"));
    let pod = lab.env("KUBECONFIG", lab.api.kubeconfig_for("proxyshift", "proxyshift"));
    let agent = pod.spawn_proxyshift(&format!("agent --node-name {NODE_NAME}"));
    condition_becomes(narrator, lab, "the agent flags the Node", "True");
    let counted = residue_metric(&metrics(lab));
    narrator.claim(counted > Some(0.0), "its metrics count the residue", counted.unwrap_or(0.0));
    agent
}

fn clean_up(narrator: &mut Narrator, lab: &Lab) {
    narrator.step(
        "Annotate the Node",
        "One annotation asks the agent to back the residue up and remove it. Meanwhile a pod keeps
         calling shop, on new connections and on open ones.",
    );
    let before = lab.dump();
    let traffic = lab.client.traffic(Traffic::to(SHOP));
    kubectl(narrator, lab, &format!("annotate node {NODE_NAME} proxyshift.dev/request=cleanup"));
    let status = lab.api.agent_outcome("cleanup");
    let seen = format!("{}. {}", text(&status["phase"]), text(&status["message"]));
    narrator.claim(status["phase"] == "Succeeded", "the agent reports on the Node", seen);
    condition_becomes(narrator, lab, "it clears the flag", "False");

    let after = lab.dump();
    narrator.claim(old_rules(&after) == 0, "the old rules are gone", format!("{} left", old_rules(&after)));
    let same = |text| before.contains(text) && before.matching(text) == after.matching(text);
    let untouched = same("network-plugin") && same("nft ip kube-proxy") && same("nft ip6 kube-proxy");
    narrator.claim(untouched, "the plugin's rule and the live rules are as before", "compared line by line");
    for (host, what, address) in [
        (&lab.client, "the deleted Service no longer answers", ADMIN),
        (&lab.ext, "its NodePort is closed", ADMIN_NODE_PORT),
    ] {
        let reply = host.ask(tcp(address));
        narrator.claim(!reply.answered(), what, format!("{address} -> {reply}"));
    }
    answers(narrator, &lab.client, "shop still answers", SHOP);
    answers(narrator, &lab.client, "over IPv6 too", SHOP_IPV6);
    let report = traffic.stop();
    let seen = format!(
        "{} of {} new ones failed, {} of {} open ones broke",
        report.new_failed, report.new, report.broken, report.established
    );
    narrator.claim(report.new > 0 && report.new_failed + report.broken == 0, "no connection was lost", seen);
}

fn scrape(narrator: &mut Narrator, lab: &Lab) {
    narrator.step(
        "Scrape the agent, as Prometheus would",
        "Beside the mode and the residue it exports conntrack's figures, and kube-proxy's own latency
         histograms labelled by mode. These are a few of the series.",
    );
    let page = metrics(lab);
    let shown = ["mode{", "conntrack_entries", "conntrack_drop_total", "sync_duration_seconds_count"];
    let lines =
        page.lines().filter(|line| shown.iter().any(|name| line.starts_with(&format!("proxyshift_{name}"))));
    narrator.show(&format!("curl {METRICS}"), &lines.collect::<Vec<_>>().join("\n"));

    let live = sum(&page, "proxyshift_mode{mode=\"nftables\"}");
    narrator.claim(live == Some(1.0), "proxyshift_mode shows nftables", live.unwrap_or(0.0));
    let residue = residue_metric(&page);
    narrator.claim(
        residue == Some(0.0),
        "proxyshift_residue_objects adds up to",
        residue.unwrap_or(f64::NAN),
    );
    for name in ["proxyshift_conntrack_entries ", "proxyshift_sync_duration_seconds_count{"] {
        let value = sum(&page, name);
        let claim = format!("{} is measured", name.trim_end_matches([' ', '{']));
        narrator.claim(value > Some(0.0), &claim, value.unwrap_or(0.0));
    }
}

fn kubectl(narrator: &Narrator, lab: &Lab, args: &str) {
    narrator.show(&format!("kubectl {args}"), &lab.api.kubectl(args).success().stdout);
}

fn answers(narrator: &mut Narrator, host: &Host, claim: &str, address: &str) {
    let reply = host.ask(tcp(address));
    narrator.claim(reply.answered(), claim, format!("{address} -> {reply}"));
}

fn condition_becomes(narrator: &mut Narrator, lab: &Lab, claim: &str, expected: &str) {
    let status = eventually(&format!("KubeProxyResidue is {expected}"), || {
        let node = lab.api.node();
        let mut conditions = node["status"]["conditions"].as_array()?.iter();
        let status = text(&conditions.find(|condition| condition["type"] == "KubeProxyResidue")?["status"]);
        (status == expected).then_some(status)
    });
    narrator.claim(status == expected, claim, format!("KubeProxyResidue={status}"));
}

fn old_rules(dump: &Dump) -> usize {
    let for_services =
        ["-A KUBE-SERVICES", "-A KUBE-NODEPORTS", "-A KUBE-EXT", "-A KUBE-SVC-", "-A KUBE-SEP-"];
    dump.matching("tables-legacy")
        .filter(|line| for_services.iter().any(|chain| line.contains(chain)))
        .lines()
        .len()
}

fn metrics(lab: &Lab) -> String {
    eventually("the agent serves metrics", || lab.http_get(METRICS)).1
}

fn residue_metric(page: &str) -> Option<f64> {
    sum(page, "proxyshift_residue_objects{")
}

/// The sum of the series that start with `prefix`, if there are any.
fn sum(page: &str, prefix: &str) -> Option<f64> {
    let lines = page.lines().filter(|line| line.starts_with(prefix));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).reduce(|a: f64, b| a + b)
}

fn text(value: &serde_json::Value) -> String {
    value.as_str().unwrap_or_default().into()
}
