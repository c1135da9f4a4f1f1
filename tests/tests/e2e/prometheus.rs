//! The alert rules and the dashboard, in a real Prometheus that scrapes the agent across a migration.

use std::{
    collections::BTreeSet,
    time::{SystemTime, UNIX_EPOCH},
};

use proxyshift_lab::{
    Backend, Host, Kubelet, Lab, NODE_NAME, Pod, Process, Proxy, Service, eventually, provision,
};
use serde_json::{Value, json};

use crate::{agent_support::*, chart::rendered};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart/files/rules.yaml");
const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/prometheus/rules.test.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/chart/files/dashboard.json");
const RUNBOOK: &str = include_str!("../../../docs/alerts.md");

/// The rules and panels that must stay empty here, and why. All others must have a result.
const EMPTY: [(&str, &str); 5] = [
    ("ProxyshiftNodeOnIPVS", "the node starts in iptables mode"),
    ("ProxyshiftConntrackNearFull", "the limit is the whole machine's"),
    ("ProxyshiftConntrackDropping", "the table never fills"),
    ("ProxyshiftStandbyFrozen", "the API stays"),
    ("ProxyshiftStandbyTooOld", "that takes 30 minutes"),
];
/// Empty, since no sync is made slow, unless the machine is so busy that they really are.
const MAY_HOLD: &str = "ProxyshiftSyncLatencyRegressed";

struct Prometheus<'a> {
    host: &'a Host,
    started: u64,
    _process: Process,
}

impl<'a> Prometheus<'a> {
    fn start(host: &'a Host, program: &str) -> Self {
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [RULES],
            "scrape_configs": [scrape_config()],
        });
        let config = format!("--config.file={}", host.write("prometheus.yaml", config.to_string()).display());
        let storage = format!("--storage.tsdb.path={}", host.path("tsdb").display());
        let argv = [program, &config, &storage, "--web.listen-address=127.0.0.1:9090"];
        Prometheus { host, started: now(), _process: host.spawn_program("prometheus", &argv) }
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let url = format!("http://127.0.0.1:9090/api/v1/{path}");
        let (code, page) =
            eventually("Prometheus answers", || self.host.http_get(&url).filter(|(code, _)| *code != 503));
        assert_eq!(code, 200, "{path}: {page}");
        serde_json::from_str::<Value>(&page).unwrap()["data"].take()
    }

    /// The labels of each series that has a number: now, or at any time since the start.
    #[track_caller]
    fn query(&self, query: &str, instant: bool) -> Vec<Value> {
        let query: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let data = self.get(&match instant {
            true => format!("query?query={query}"),
            false => format!("query_range?query={query}&start={}&end={}&step=0.25", self.started, now() + 1),
        });
        let has_number = |series: &&Value| {
            let mut points = list(&series["values"]).iter().chain(series.get("value"));
            points.any(|point| point[1] != "NaN")
        };
        list(&data["result"]).iter().filter(has_number).map(|series| series["metric"].clone()).collect()
    }

    #[track_caller]
    fn sees(&self, query: &str) {
        eventually(&format!("Prometheus has {query}"), || !self.query(query, true).is_empty());
    }

    fn rules(&self) -> Vec<Value> {
        list(&self.get("rules")["groups"]).iter().flat_map(|group| list(&group["rules"])).cloned().collect()
    }
}

/// One discovered pod, relabelled as the chart's PodMonitor says.
fn scrape_config() -> Value {
    let monitor = rendered("--set podMonitor.enabled=true", "PodMonitor");
    let steps = monitor["spec"]["podMetricsEndpoints"][0]["relabelings"].to_string();
    let steps = steps.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label");
    let labels = json!({"__meta_kubernetes_pod_node_name": NODE_NAME, "pod": "proxyshift-abcde"});
    json!({
        "job_name": "pods",
        "static_configs": [{"targets": ["127.0.0.1:19249"], "labels": labels}],
        "relabel_configs": serde_json::from_str::<Value>(&steps).unwrap(),
    })
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn metric_names(query: &str) -> impl Iterator<Item = &str> {
    let words = query.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    words.filter(|word| word.starts_with("proxyshift_") || word.starts_with("proxyshift:"))
}

fn eager(mode: &str) -> Proxy {
    Proxy::mode(mode).config("iptables: {minSyncPeriod: 1ms}\nnftables: {minSyncPeriod: 1ms}")
}

/// Changes endpoints until Prometheus has enough syncs of `mode` for a percentile.
fn churn(lab: &Lab, prometheus: &Prometheus<'_>, mode: &str) {
    let labels = format!(r#"{{mode="{mode}",ip_family="IPv4"}}"#);
    prometheus.sees(&format!("proxyshift_sync_duration_seconds_count{labels}"));
    let count = |name: &str| {
        let name = format!(r#"kubeproxy_{name}_duration_seconds_count{{ip_family="IPv4"}}"#);
        total(&series(&lab.proxy_metrics().unwrap()), &name)
    };
    // A rate needs a first reading, and then more.
    change(lab, Pod::B);
    eventually("the change is timed", || count("network_programming") > 0.0);
    hurry(lab, mode);
    prometheus.sees(&format!("proxyshift_network_programming_duration_seconds_count{labels}"));
    let enough = count("sync_proxy_rules") + 100.0;
    change(lab, Pod::A);
    eventually("there are enough syncs", || {
        [Pod::B, Pod::A].repeat(20).into_iter().for_each(|pod| lab.api.set_endpoints("web", &[pod]));
        count("sync_proxy_rules") >= enough
    });
    hurry(lab, &format!("{mode}-again"));
    prometheus.sees(&format!("proxyshift:sync_duration_seconds:p99_1h{labels}"));
}

/// Changes the endpoint, and stamps that as the EndpointSlice controller does.
fn change(lab: &Lab, pod: Pod) {
    lab.api.set_endpoints("web", &[pod]);
    let now = lab.sh("date -u +%FT%T.%NZ");
    let stamp = format!("endpoints.kubernetes.io/last-change-trigger-time={}", now.trim());
    let slices = "endpointslices -l kubernetes.io/service-name=web";
    lab.api.kubectl(&format!("annotate --overwrite {slices} {stamp}")).success();
}

/// Any request makes the agent read the node now, rather than in up to 30 s.
fn hurry(lab: &Lab, id: &str) {
    lab.api.ask_agent(&format!("plan@{id}"));
}

fn exported(lab: &Lab) -> BTreeSet<String> {
    scrape(lab)
        .into_keys()
        .map(|series| format!("proxyshift_{}", series.split('{').next().unwrap()))
        .collect()
}

/// Two kube-proxies, then none, then two DaemonSets that are no whole split.
fn placement_faults(lab: &Lab, prometheus: &Prometheus<'_>) {
    let second = lab.spawn(
        "exec kube-proxy --kubeconfig kube-proxy.kubeconfig --hostname-override node1 \
         --conntrack-max-per-core 0 --oom-score-adj 0",
    );
    eventually("the second has started", || second.stderr().contains("Version info"));
    hurry(lab, "two");
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftTwoKubeProxies"}"#);
    second.kill();
    lab.stop_proxy();
    hurry(lab, "none");
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftNoKubeProxy"}"#);

    for name in ["kube-proxy", "kube-proxy-nftables"] {
        let (labels, containers) = (json!({"app": name}), json!([{"name": "kube-proxy", "image": name}]));
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        let ours = (name != "kube-proxy").then(|| json!({"proxyshift.dev/kube-proxy": "nftables"}));
        let daemon_set = json!({"metadata": {"name": name, "labels": ours}, "spec": spec});
        lab.api.post("/apis/apps/v1/namespaces/kube-system/daemonsets", daemon_set);
    }
    lab.api.kubectl(&format!("label node {NODE_NAME} proxyshift.dev/kube-proxy=nftables")).success();
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftSplitBroken",fault="erased"}"#);
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftSplitBroken",fault="config"}"#);
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftSplitImagesDiffer"}"#);
}

/// Evaluates one query of the rule or panel `name`.
#[track_caller]
fn evaluate(prometheus: &Prometheus<'_>, known: &BTreeSet<String>, name: &str, query: &str, instant: bool) {
    for metric in metric_names(query) {
        assert!(known.contains(metric), "{name} uses {metric}, which the agent does not export");
    }
    let series = prometheus.query(query, instant);
    match EMPTY.iter().find(|(empty, _)| *empty == name) {
        Some((_, why)) => assert!(series.is_empty(), "{name} has {series:?}, but {why}"),
        None => assert!(!series.is_empty() || name == MAY_HOLD, "{name} is empty: {query}"),
    }
    if name.ends_with("by mode") {
        let shows = |mode| series.iter().any(|labels| labels["mode"] == mode);
        assert!(shows("iptables") && shows("nftables"), "{name} lacks the old or the new mode: {series:?}");
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn every_rule_and_dashboard_query_works_across_a_migration() {
    let programs = provision::prometheus().unwrap();
    let program = |name| programs.join(name).display().to_string();
    let lab = Lab::new();
    let prometheus = Prometheus::start(lab.node(), &program("prometheus"));
    let promtool = program("promtool");
    lab.run(&[&promtool, "check", "rules", "--lint-fatal", RULES], "").success();
    let unit_tests = lab.spawn_program("promtool", &[&promtool, "test", "rules", CASES]);
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A])]);
    lab.start_proxy(eager("iptables"));
    let agent = start(&deploy(&lab), "");

    churn(&lab, &prometheus, "iptables");
    let mut kubelet = Kubelet::new(&lab);
    kubelet.proxyshift("verify --keep 1h").success();
    lab.api.annotate(REQUEST, "migrate");
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftHandoverStuck",step="switch"}"#);
    lab.start_proxy(eager("nftables"));
    let done = lab.api.agent_outcome("migrate");
    assert_eq!(done["phase"], "Succeeded", "{done:#}");
    // Fewer Services make quicker syncs.
    lab.proxyshift("verify --remove-fixtures").success();
    churn(&lab, &prometheus, "nftables");
    prometheus.sees(&format!(r#"absent(ALERTS{{alertname!="{MAY_HOLD}"}})"#));

    let rules = prometheus.rules();
    let mut known = exported(&lab);
    known.extend(rules.iter().map(|rule| text(&rule["name"]).to_owned()));
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for panel in list(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row") {
        assert!(!list(&panel["targets"]).is_empty(), "{panel}");
        for target in list(&panel["targets"]) {
            let query = [("$instance", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")]
                .iter()
                .fold(text(&target["expr"]).to_owned(), |query, (name, value)| query.replace(name, value));
            evaluate(&prometheus, &known, text(&panel["title"]), &query, target["instant"] == true);
        }
    }
    for variable in list(&dashboard["templating"]["list"]).iter().filter(|one| one["type"] == "query") {
        let arguments = text(&variable["query"]).trim_start_matches("label_values(").trim_end_matches(')');
        let (metric, label) = arguments.split_once(", ").unwrap();
        evaluate(&prometheus, &known, label, &format!(r#"{metric}{{{label}!=""}}"#), true);
    }

    // Each fault makes its alert pending. The unit tests cover the wait until it fires.
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    lab.start_proxy(Proxy::mode("nftables"));
    hurry(&lab, "residue");
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftResidueCatchesTraffic",mode="iptables"}"#);
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftModeDrift",mode="iptables"}"#);
    lab.sh("nft delete table ip kube-proxy");
    hurry(&lab, "deleted");
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftKubeProxyRulesGone",mode="nftables",ip_family="IPv4"}"#);
    lab.spawn_proxy(Proxy::mode("iptables").breaking("iptables-restore"));
    eventually("its sync has failed", || lab.proxy_log().contains("Failed to execute iptables-restore"));
    hurry(&lab, "broken");
    prometheus.sees(
        r#"ALERTS{alertname="ProxyshiftKubeProxyNotSyncing"} and on () proxyshift_mode{mode="iptables"} == 1"#,
    );
    placement_faults(&lab, &prometheus);
    known.extend(exported(&lab));
    agent.kill();
    prometheus.sees(r#"ALERTS{alertname="ProxyshiftAgentDown"}"#);

    let cases = std::fs::read_to_string(CASES).unwrap();
    for rule in prometheus.rules() {
        let name = text(&rule["name"]);
        assert_eq!(rule["health"], "ok", "{rule:#}");
        evaluate(&prometheus, &known, name, text(&rule["query"]), false);
        if rule["type"] == "alerting" {
            assert_eq!(rule["annotations"]["runbook"], format!("docs/alerts.md#{}", name.to_lowercase()));
            assert!(RUNBOOK.contains(&format!("\n## {name}\n")), "the runbook lacks {name}");
            assert!(cases.contains(&format!("alertname=\"{name}\"")), "{name} has no unit test");
        }
    }
    for labels in prometheus.query(r#"ALERTS{alertname!~"ProxyshiftSplit.*"}"#, false) {
        assert!(labels["instance"] == NODE_NAME && labels["job"] == "proxyshift", "{labels}");
        assert!(labels["pod"].is_null(), "{labels}");
    }
    unit_tests.wait().success().says("SUCCESS");
}
