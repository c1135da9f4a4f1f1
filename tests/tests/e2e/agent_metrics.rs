//! The agent's HTTP port.

use proxyshift_lab::{Lab, Pod, Proxy, Sandbox, Service, eventually, tcp};

use crate::agent_support::*;

const SYNCS: &str = "kubeproxy_sync_proxy_rules_duration_seconds_count";

#[test]
#[ignore = "needs root: cargo lab test"]
fn histograms_add_up_across_restarts_and_a_change_of_mode() {
    let lab = Lab::new();
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A])]);
    let _agent = start(&lab, "--standalone");
    let mut last = Series::new();
    // Waits until the agent shows `earlier` syncs plus all of this kube-proxy's, and gives that number.
    let mut caught_up = |mode: &str, earlier: f64| {
        eventually("the agent has every sync", || {
            let now = scrape(&lab);
            for (name, value) in last.iter().filter(|(name, _)| name.contains("duration_seconds")) {
                assert!(now[name] >= *value, "{name} fell from {value} to {}", now[name]);
            }
            last = now;
            let expected = earlier + total(&series(&lab.proxy_metrics().unwrap()), SYNCS);
            (total(&last, &format!("sync_duration_seconds_count{{mode=\"{mode}\"")) == expected)
                .then_some(expected)
        })
    };
    lab.start_proxy(Proxy::mode("iptables"));
    let first = caught_up("iptables", 0.0);
    lab.start_proxy(Proxy::mode("iptables"));
    let second = caught_up("iptables", first);
    lab.start_proxy(Proxy::mode("nftables"));
    caught_up("nftables", 0.0);
    assert!(first >= 2.0 && second >= first + 2.0);

    // The EndpointSlice controller stamps each change like this.
    let now = lab.sh("sleep 1; date -u +%FT%TZ");
    let stamp = format!("endpoints.kubernetes.io/last-change-trigger-time={}", now.trim());
    lab.api.kubectl(&format!("annotate endpointslices -l kubernetes.io/service-name=web {stamp}")).success();
    let programmed = r#"network_programming_duration_seconds_count{mode="nftables",ip_family="IPv4"}"#;
    eventually("the change is timed", || total(&scrape(&lab), programmed) == 1.0);

    assert!(lab.client.ask(tcp("10.96.0.12:80")).answered());
    let metrics = scrape(&lab);
    let labels = r#"mode="iptables",ip_family="IPv4"}"#;
    let count = metrics[&format!("sync_duration_seconds_count{{{labels}")];
    assert_eq!(metrics[&format!("sync_duration_seconds_bucket{{le=\"+Inf\",{labels}")], count);
    assert_eq!((metrics[r#"mode{mode="nftables"}"#], total(&metrics, "mode{")), (1.0, 1.0));
    let limit: f64 = lab.sh("cat /proc/sys/net/netfilter/nf_conntrack_max").trim().parse().unwrap();
    assert!(metrics["conntrack_entries"] >= 1.0 && metrics["conntrack_entries_limit"] == limit);
    for counter in ["drop", "early_drop", "insert_failed", "invalid"] {
        assert!(metrics.contains_key(&format!("conntrack_{counter}_total")), "{counter}");
    }
    let page = lab.http_get("http://127.0.0.1:19249/metrics").unwrap().1;
    assert!(page.contains("# HELP proxyshift_conntrack_drop Packets dropped because"), "{page}");
    for (series, labels) in metrics.keys().map(|series| series.split_once('{').unwrap_or((series, ""))) {
        let name =
            ["_bucket", "_sum", "_count"].iter().fold(series, |name, part| name.trim_end_matches(part));
        let mut rows = include_str!("../../../docs/reference/metrics.md").lines();
        let row = rows.find(|row| row.starts_with(&format!("| `{name}` |"))).expect(name);
        for (label, _) in labels.split(',').filter_map(|pair| pair.split_once('=')) {
            assert!(label == "le" || row.contains(&format!("`{label}`")), "{row} lacks {label}");
        }
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_port_stays_open_to_probes_and_scrapes_read_no_rules() {
    let node = Sandbox::new();
    let _agent = start(&node, "--standalone");
    let scans = scrape(&node)["scans_total"];
    (0..50).for_each(|_| assert_eq!(code(&node, "metrics?x=1"), Some(200)));
    // Routine scans are 30 s apart or more.
    assert!(scrape(&node)["scans_total"] < scans + 10.0);

    let curl = "curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:19249/healthz";
    assert_eq!(code(&node, "other"), Some(404));
    assert_eq!(node.sh(&format!("{curl} -X POST")), "405");
    assert_eq!(node.try_sh(&format!("{curl} -H 'Long: {}'", "x".repeat(20_000))).stdout, "431");
    // More idle connections than the limit: a probe still gets in, and all are closed in the end.
    let idle = "for _ in {1..100}; do exec {fd}<>/dev/tcp/127.0.0.1/19249; done";
    let script = format!("{idle}; {curl}; timeout 60 cat <&$fd");
    assert_eq!(node.run(&["bash", "-ec", &script], "").success().stdout, "200");

    node.proxyshift("agent --standalone").exits(1).says("cannot listen on :19249");
    node.proxyshift("agent --standalone --listen nowhere").exits(2).says("must end in a port");
}
