//! Fleets whose agents arm at their own pace, and each give up after their timeout.

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Phase, RequestStep, Status, Step, keys};
use proxyshift_rollout::{Arming, Node, Nodes, Tracker};
use serde_json::json;

const TIMEOUT: i64 = 900;
/// From giving up to saying how it ended.
const DISARMING: i64 = 20;

fn at(second: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(second)
}

/// As it is at `now`, if it arms at `armed`.
fn node(armed: i64, now: i64) -> Node {
    let in_step = |step| Status { step: RequestStep::Handover(step), ..Status::begin("migrate@1", at(0)) };
    let status = match now - armed {
        ..0 => in_step(Step::Prepare),
        0..TIMEOUT => Status { armed_until: Some(at(armed + TIMEOUT)), ..in_step(Step::Switch) },
        since if since < TIMEOUT + DISARMING => Status { turning_back: true, ..in_step(Step::Yield) },
        _ => in_step(Step::Yield).finish(Phase::RolledBack, String::new(), json!({}), at(now)),
    };
    with_status(&status, now)
}

fn with_status(status: &Status, now: i64) -> Node {
    let beat = json!({"type": keys::BLOCKED_CONDITION, "lastHeartbeatTime": at(now)});
    let annotations = json!({keys::STATUS_ANNOTATION: status.to_annotation()});
    serde_json::from_value(
        json!({"metadata": {"annotations": annotations}, "status": {"conditions": [beat]}}),
    )
    .unwrap()
}

#[test]
fn a_fleet_counts_as_armed_only_while_every_node_is() {
    let mut outcomes = [0; 2];
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let arms_at = Vec::from_iter(
            (0..3).map(|n| n % 2 * rng.i64(TIMEOUT - 60..TIMEOUT + 60) + rng.i64(..20).rem_euclid(20)),
        );
        let mut tracker = Tracker::default();
        (0..3).for_each(|n| tracker.follow(&n.to_string(), "migrate@1", at(0)));
        let (now, arming) = ([0].into_iter().chain((TIMEOUT - 70..).step_by(5)))
            .map(|now| {
                let nodes: Nodes =
                    (0..).zip(&arms_at).map(|(n, &armed)| (format!("{n}"), node(armed, now))).collect();
                tracker.update(&nodes, at(now));
                (now, tracker.arming(at(now)))
            })
            .find(|(_, arming)| *arming != Arming::Pending)
            .unwrap();
        let all_are = arms_at.iter().all(|armed| (0..TIMEOUT).contains(&(now - armed)));
        let first_disarms = at(arms_at.iter().min().unwrap() + TIMEOUT);
        assert_eq!(
            arming,
            if all_are { Arming::Armed(Some(first_disarms)) } else { Arming::Failed },
            "seed {seed}"
        );
        outcomes[usize::from(all_are)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 30), "{outcomes:?}");
}

#[test]
fn once_the_restarts_have_begun_a_failure_disarms_nobody() {
    let mut tracker = Tracker::default();
    ["a", "b"].into_iter().for_each(|name| tracker.follow(name, "migrate@1", at(0)));
    let syncing = Status { step: RequestStep::Handover(Step::Sync), ..Status::begin("migrate@1", at(0)) };
    let nodes = [("a".into(), node(0, TIMEOUT + 1)), ("b".into(), with_status(&syncing, TIMEOUT + 1))];
    tracker.update(&nodes.into(), at(TIMEOUT + 1));
    assert_eq!(tracker.arming(at(TIMEOUT + 1)), Arming::TooLate);
}
