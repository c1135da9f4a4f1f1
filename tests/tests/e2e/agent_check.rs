//! The preflight in the agent: its condition, metric, waivers and request.

use proxyshift_lab::{Lab, NODE_NAME, Proxy, Service, eventually};
use serde_json::{Value, json};

use crate::agent_support::*;

const WAIVE: &str = "proxyshift.dev/waive";

fn iptables_node() -> Lab {
    let lab = Lab::new();
    lab.api.create(Service::rich());
    lab.start_proxy(Proxy::mode("iptables"));
    lab
}

fn blocked(lab: &Lab) -> Value {
    condition(lab, "NFTablesMigrationBlocked")
}

/// The one status of `forward-policy` that the metric shows as 1.
fn forward_policy(lab: &Lab) -> &'static str {
    let metrics = scrape(lab);
    let mut statuses = vec!["pass", "waived", "warn", "unknown", "block"];
    statuses.retain(|status| {
        metrics[&format!(r#"check_status{{check="forward-policy",status="{status}"}}"#)] == 1.0
    });
    assert_eq!(statuses.len(), 1, "{statuses:?}");
    statuses[0]
}

fn shows(lab: &Lab, condition: &str, metric: &str) {
    eventually(&format!("the condition is {condition} and the metric {metric}"), || {
        blocked(lab)["status"] == condition && forward_policy(lab) == metric
    });
}

/// The Events whose reason starts so, oldest first.
fn events(lab: &Lab, prefix: &str) -> Vec<Value> {
    let list = lab.api.get("/api/v1/namespaces/default/events?fieldSelector=source%3Dproxyshift");
    let all = list["items"].as_array().unwrap().iter();
    all.filter(|event| event["reason"].as_str().unwrap().starts_with(prefix)).cloned().collect()
}

fn turns(lab: &Lab) -> Vec<Value> {
    events(lab, "Migration").iter().map(|event| event["reason"].clone()).collect()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_condition_and_metric_follow_the_rules_unasked() {
    let lab = iptables_node();
    let agent = start(&deploy(&lab), "");
    shows(&lab, "False", "pass");
    lab.sh("iptables -P FORWARD DROP");
    shows(&lab, "True", "block");
    assert!(blocked(&lab)["message"].as_str().unwrap().contains("forward-policy"), "{}", blocked(&lab));
    lab.sh("iptables -P FORWARD ACCEPT");
    shows(&lab, "False", "pass");
    eventually("each turn has its Event", || turns(&lab) == ["MigrationBlocked", "MigrationReady"]);
    assert_eq!(status(&lab), Value::Null);

    agent.stop().success();
    lab.sh("iptables -P FORWARD DROP");
    let _agent = start(&lab, "--standalone");
    assert_eq!(forward_policy(&lab), "block");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_check_request_gives_the_fix_and_heeds_waivers() {
    let lab = iptables_node();
    lab.sh("iptables -P FORWARD DROP");
    let pod = deploy(&lab);
    let agent = start(&pod, "");
    let done = lab.api.ask_agent("check");
    let (summary, first) = (&done["summary"], &done["summary"]["findings"][0]);
    assert!(done["phase"] == "Blocked" && summary["verdict"] == "blocked", "{done}");
    assert!(first["id"] == "forward-policy" && done["waived"] == json!([]), "{done}");
    assert!(first["fix"].as_str().unwrap().contains("FORWARD"), "{done}");
    let back = lab.api.ask_agent("check:iptables");
    assert!(back["phase"] == "Succeeded" && back["summary"]["target"] == "iptables", "{back}");

    lab.api.annotate(WAIVE, "forward_policy");
    let done = lab.api.ask_agent("check@misspelt");
    assert!(done["phase"] == "Blocked" && done["waived"] == json!([]), "{done}");
    assert!(done["waiver_error"].as_str().unwrap().contains("\"forward_policy\""), "{done}");
    let event = eventually("the mistake has an Event", || events(&lab, "UnknownWaiver").pop());
    assert!(event["message"].as_str().unwrap().contains("\"forward_policy\""), "{event}");

    let both = format!("annotate node {NODE_NAME} --overwrite {REQUEST}=check@2 {WAIVE}=Forward-Policy,");
    lab.api.kubectl(&both).success();
    let done = lab.api.agent_outcome("check@2");
    assert!(done["phase"] == "Succeeded" && done["waiver_error"].is_null(), "{done}");
    for status in [done, lab.api.ask_agent("plan"), lab.api.ask_agent("nonsense")] {
        assert_eq!(status["waived"], json!(["forward-policy"]), "{status}");
    }
    shows(&lab, "False", "waived");

    // A restart does not announce the waived block; withdrawing the waiver does.
    agent.stop().success();
    let _agent = start(&pod, "");
    shows(&lab, "False", "waived");
    lab.api.kubectl(&format!("annotate node {NODE_NAME} {WAIVE}-")).success();
    shows(&lab, "True", "block");
    eventually("each turn has its Event", || {
        turns(&lab) == ["MigrationBlocked", "MigrationReady", "MigrationBlocked"]
    });
}
