//! The planner against a model cluster: each rule alone, and then all of them under churn.

mod churn;
mod cluster;

use cluster::Cluster;
use jiff::SignedDuration;
use proxyshift_model::{NodeRecord, Phase, Raised, Severity, Step, keys};
use proxyshift_rollout::{ActionKind, Reason};
use serde_json::{Value, json};

/// Pool `c` is the canary.
fn cluster(names: &str, target: Value) -> Cluster {
    let canary = json!({"name": "canary", "nodeSelector": {"matchLabels": {"pool": "c"}}, "soak": "1h", "approval": true});
    let mut cluster =
        Cluster::new(json!({"target": target, "stages": [canary, {"name": "rest", "concurrency": 2}]}));
    names.split(' ').for_each(|name| cluster.join(name));
    cluster
}

fn moving(names: &str) -> Cluster {
    cluster(names, json!({"mode": "nftables"}))
}

fn past_the_canary(names: &str) -> Cluster {
    let mut cluster = moving(names);
    assert_eq!(cluster.step(), "c1");
    assert_eq!(cluster.metadata("c1", "annotations", keys::SOAK_ANNOTATION), Some("1h"));
    assert_eq!(
        (&*cluster.after("c1", Phase::Succeeded), cluster.status.phase),
        ("", Reason::AwaitingApproval)
    );
    cluster.spec["approved"] = json!(["canary"]);
    cluster
}

#[track_caller]
fn is_held(cluster: &mut Cluster, reason: Reason) {
    assert_eq!((&*cluster.step(), cluster.status.phase), ("", reason), "{}", cluster.status.message);
}

#[test]
fn a_canary_that_cannot_move_holds_the_rest() {
    is_held(&mut moving("a1"), Reason::NoCanary);
    let mut cluster = moving("a1 c1");
    cluster.set_ready("c1", false);
    is_held(&mut cluster, Reason::NoCanary);
    cluster.set_ready("c1", true);
    assert_eq!(cluster.step(), "c1");
}

#[test]
fn each_hold_stops_starts_and_only_a_pause_stops_the_way_back() {
    let mut cluster = past_the_canary("a1 c1");
    cluster.facts.gate = Some("Closed.".into());
    is_held(&mut cluster, Reason::GateClosed);
    cluster.spec["windows"] = json!([{"days": ["Sun"], "startTime": "00:00", "endTime": "00:00"}]);
    is_held(&mut cluster, Reason::OutsideWindow);
    cluster.facts.unprepared = Some("No split.".into());
    is_held(&mut cluster, Reason::NotPrepared);
    (cluster.spec["paused"], cluster.spec["rollBack"], cluster.facts.unprepared) =
        (json!(true), json!(true), None);
    is_held(&mut cluster, Reason::Paused);
    cluster.spec["paused"] = json!(false);
    assert_eq!(cluster.step(), "c1");
    assert_eq!((&*cluster.after("c1", Phase::Succeeded), cluster.status.phase), ("", Reason::Complete));
    assert_eq!(cluster.metadata("c1", "labels", keys::MODE_LABEL), Some("ipvs"));
}

#[test]
fn going_back_ends_a_soak() {
    let mut cluster = moving("c1");
    cluster.step();
    cluster.reach("c1", Step::Soak);
    cluster.spec["rollBack"] = json!(true);
    cluster.step();
    assert!(cluster.metadata("c1", "annotations", keys::REQUEST_ANNOTATION).unwrap().starts_with("abort@"));
    assert!(cluster.plan().is_empty());
}

#[test]
fn a_failure_outlasts_its_node_until_a_retry() {
    let mut cluster = past_the_canary("a1 a2 a3 b1 c1");
    assert_eq!(cluster.step(), "a1 b1");
    assert_eq!((&*cluster.after("a1", Phase::RolledBack), cluster.status.phase), ("", Reason::NodesFailed));
    cluster.after("b1", Phase::Succeeded);
    cluster.join("a1");
    is_held(&mut cluster, Reason::NodesFailed);
    cluster.spec["retry"] = json!("1");
    assert_eq!(cluster.step(), "a1 a2");
}

#[test]
fn a_node_that_dies_counts_as_failed_only_if_its_move_may_be_why() {
    for (minutes, reason) in [(1, Reason::NodesFailed), (11, Reason::Progressing)] {
        let mut cluster = past_the_canary("a1 c1");
        cluster.now += SignedDuration::from_mins(minutes);
        cluster.set_ready("c1", false);
        cluster.step();
        assert_eq!(cluster.status.phase, reason);
    }
}

#[test]
fn a_node_that_is_taken_back_by_hand_is_not_moved_again() {
    let mut cluster = past_the_canary("a1 c1");
    cluster.patch("c1", &json!({"metadata": {"labels": {keys::MODE_LABEL: "ipvs"}}}));
    is_held(&mut cluster, Reason::NodesFailed);
}

#[test]
fn a_request_that_nobody_takes_is_withdrawn_and_put_again() {
    let mut cluster = past_the_canary("a1 c1");
    assert_eq!(cluster.step(), "a1");
    assert_eq!(String::from_iter((0..10).map(|_| cluster.step())), "");
    assert_eq!(cluster.metadata("a1", "annotations", keys::REQUEST_ANNOTATION), None);
    is_held(&mut cluster, Reason::NodesBlocked);
    cluster.now += SignedDuration::from_mins(5);
    assert_eq!(cluster.step(), "a1");
}

#[test]
fn a_waiver_holds_until_it_expires_and_leaves_the_nodes_own() {
    let mut cluster = moving("c1");
    let findings = vec![Raised { id: "hook-order".into(), status: Severity::Block, summary: String::new() }];
    let record = NodeRecord { findings, ..NodeRecord::default() }.to_annotation();
    cluster.patch("c1", &json!({"metadata": {"annotations": {keys::AGENT_ANNOTATION: record, keys::WAIVE_ANNOTATION: "own"}}}));
    cluster.spec["waivers"] = json!([{"id": "Hook-Order", "expires": cluster.now}]);
    is_held(&mut cluster, Reason::NodesBlocked);
    cluster.spec["waivers"][0]["expires"] = json!("2028-01-01T00:00:00Z");
    assert_eq!(cluster.step(), "c1");
    assert_eq!(cluster.metadata("c1", "annotations", keys::WAIVE_ANNOTATION), Some("own,hook-order"));
    cluster.after("c1", Phase::Succeeded);
    assert_eq!(cluster.metadata("c1", "annotations", keys::WAIVE_ANNOTATION), Some("own"));
}

#[test]
fn a_pod_is_deleted_only_on_an_armed_node_and_only_while_that_is_wanted() {
    let kinds = |cluster: &mut Cluster| Vec::from_iter(cluster.plan().iter().map(|action| action.kind));
    let mut cluster = cluster("c1", json!({"image": "new"}));
    assert_eq!(cluster.step(), "c1");
    cluster.reach("c1", Step::Switch);
    assert_eq!(kinds(&mut cluster), []);
    let now = cluster.now;
    cluster.show("c1", |status| status.armed_until = Some(now + SignedDuration::from_secs(15)));
    assert_eq!(kinds(&mut cluster), [ActionKind::Abort]);
    cluster.show("c1", |status| status.armed_until = Some(now + SignedDuration::from_mins(15)));
    assert_eq!(kinds(&mut cluster), [ActionKind::DeletePod { unlabel: false }]);
    cluster.facts.unprepared = Some("Another image.".into());
    assert_eq!(kinds(&mut cluster), [ActionKind::Abort]);
    cluster.facts.unprepared = None;
    cluster.spec["approved"] = json!(["canary"]);
    cluster.join("a1");
    assert_eq!((&*cluster.after("c1", Phase::Succeeded), cluster.status.phase), ("", Reason::Complete));
    cluster.spec["target"]["image"] = json!("newer");
    assert_eq!(cluster.step(), "c1");
}

#[test]
fn no_node_starts_while_another_turns_back() {
    let mut cluster = past_the_canary("a1 a2 a3 c1");
    assert_eq!(cluster.step(), "a1 a2");
    cluster.show("a1", |status| status.turning_back = true);
    assert_eq!((&*cluster.after("a2", Phase::Succeeded), cluster.status.phase), ("", Reason::NodesFailed));
}

#[test]
fn a_node_that_is_not_ready_is_asked_to_go_back_once() {
    let mut cluster = past_the_canary("c1");
    cluster.set_ready("c1", false);
    cluster.spec["rollBack"] = json!(true);
    assert_eq!(String::from_iter((0..4).map(|_| cluster.step())), "c1");
}

#[test]
fn a_node_that_keeps_refusing_is_asked_last_and_ever_more_rarely() {
    let mut cluster = past_the_canary("a1 a2 a3 c1");
    cluster.facts.slots = 1;
    assert_eq!((&*cluster.step(), &*cluster.after("a1", Phase::Blocked)), ("a1", "a2"));
    cluster.now += SignedDuration::from_mins(5);
    assert_eq!(cluster.after("a2", Phase::Succeeded), "a3");
    assert_eq!((&*cluster.after("a3", Phase::Succeeded), &*cluster.after("a1", Phase::Blocked)), ("a1", ""));
    for started in ["", "a1"] {
        cluster.now += SignedDuration::from_mins(5);
        assert_eq!(cluster.step(), started);
    }
}

#[test]
fn a_node_does_not_wait_for_a_slot_for_ever() {
    let mut cluster = moving("c1");
    cluster.step();
    cluster.reach("c1", Step::Prepare);
    cluster.now += SignedDuration::from_mins(10);
    cluster.step();
    assert!(cluster.metadata("c1", "annotations", keys::REQUEST_ANNOTATION).unwrap().starts_with("abort@"));
    assert_eq!((&*cluster.after("c1", Phase::Succeeded), cluster.status.phase), ("", Reason::NodesBlocked));
    cluster.now += SignedDuration::from_mins(5);
    assert_eq!(cluster.step(), "c1");
}

#[test]
fn finalizing_waits_for_every_nodes_mode_and_does_not_fight_for_a_label() {
    let mut cluster = cluster("a1 c1", json!({"mode": "ipvs", "finalize": true}));
    cluster.patch("a1", &json!({"metadata": {"labels": {keys::MODE_LABEL: "iptables"}}}));
    is_held(&mut cluster, Reason::NodesBlocked);
    cluster.nodes.remove("a1");
    assert_eq!(cluster.step(), "c1");
    cluster.patch("c1", &json!({"metadata": {"labels": {keys::KUBE_PROXY_LABEL: "ipvs"}}}));
    assert_eq!((&*cluster.after("c1", Phase::Succeeded), cluster.status.phase), ("", Reason::NodesFailed));
}

#[test]
fn a_kube_proxy_that_stops_just_after_its_restart_holds_the_rest() {
    let mut cluster = cluster("a1 c1", json!({"image": "new"}));
    cluster.step();
    cluster.after("c1", Phase::Succeeded);
    cluster.spec["approved"] = json!(["canary"]);
    cluster.patch("c1", &json!({"metadata": {"labels": {keys::MODE_LABEL: null}}}));
    is_held(&mut cluster, Reason::NodesFailed);
    cluster.patch("c1", &json!({"metadata": {"labels": {keys::MODE_LABEL: "ipvs"}}}));
    assert_eq!(cluster.step(), "a1");
}
