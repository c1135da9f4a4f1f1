use std::collections::BTreeMap;

use proxyshift_model::{Mode, NodeRecord};
use proxyshift_rollout::Node;
use serde_json::{Value, json};

use super::{
    compose, html, markdown,
    measures::SIGNALS,
    outcome::NodeOutcome::{self, *},
    review::{Review, Scope, Verdict},
};
use crate::commands::audit::pools::tests::{NOW, node};

type Change = fn(&mut Value);

/// The record of a move in which everything passed, after `change`.
fn record(change: impl FnOnce(&mut Value)) -> NodeRecord {
    let signals =
        SIGNALS.map(|(name, _)| json!({"name": name, "before": "1", "after": "1", "verdict": "pass"}));
    let probes = "9 passed, 0 failed, 1 skipped";
    let mut record = json!({"moved": {
        "phase": "Succeeded", "finished": NOW, "message": "Done.", "from": "ipvs", "to": "nftables", "signals": signals,
        "parity": "7 of 7 frontends identical", "probes_before": probes, "probes_after": probes,
    }});
    change(&mut record);
    serde_json::from_value(record).unwrap()
}

fn review(name: &str, nodes: &[Node]) -> Review {
    let scope = Scope {
        context: name.into(),
        selector: name.into(),
        to: Mode::Nftables,
        written: NOW,
        split: Default::default(),
    };
    Review::of(scope, &BTreeMap::from([(name, Vec::from_iter(nodes))]))
}

fn failed_verify(finished: &str) -> Value {
    json!({"phase": "Failed", "finished": finished, "message": "Wrong.", "frontends": 7, "probes": ""})
}

#[test]
fn a_report_is_green_only_with_nothing_to_do() {
    use Verdict::*;
    let (new, old) = ("nftables", "ipvs");
    let cases: [(Option<i64>, &str, Change, NodeOutcome, Verdict); 25] = [
        (Some(1), new, |r| r["kube_proxies"] = json!(2), NeedsAttention, Incomplete),
        (Some(1), new, |r| r["tables"] = json!("a standby serves"), NeedsAttention, Incomplete),
        (
            Some(1),
            new,
            |r| {
                ["probes_before", "probes_after"]
                    .iter()
                    .for_each(|when| r["moved"][when] = json!("8 passed, 1 failed"))
            },
            NeedsAttention,
            Incomplete,
        ),
        (Some(1), new, |_| {}, Moved, Passed),
        (Some(1), new, |r| r["verified"] = failed_verify("1970-01-01T00:00:00Z"), Moved, Passed),
        (Some(1), new, |r| r["verified"] = failed_verify("1970-01-03T00:00:00Z"), Regressed, Problems),
        (Some(1), new, |r| r["moved"]["signals"][0]["verdict"] = json!("not enough data"), Moved, Passed),
        (Some(1), new, |r| r["moved"]["signals"] = json!([]), Moved, Passed),
        (Some(1), new, |r| r["moved"]["probes_after"] = json!(null), Moved, Passed),
        (
            Some(1),
            new,
            |r| r["moved"]["probes_after"] = json!("0 passed, 0 failed, 9 skipped"),
            Moved,
            Passed,
        ),
        (Some(1), new, |r| r["moved"]["parity"] = json!(null), Moved, Unproven),
        (Some(1), new, |r| r["moved"]["parity"] = json!("0 of 0 frontends identical"), Moved, Unproven),
        (
            Some(1),
            new,
            |r| {
                r["moved"]["parity"] =
                    json!("6 of 7 frontends identical, 1 changed, with no API to confirm it")
            },
            Moved,
            Unproven,
        ),
        (Some(1), new, |r| *r = json!({}), Unrecorded, Unproven),
        (
            Some(1),
            new,
            |r| r["moved"]["parity"] = json!("6 of 7 frontends identical, 1 wrong"),
            Regressed,
            Problems,
        ),
        (
            Some(1),
            new,
            |r| r["moved"]["probes_after"] = json!("8 passed, 1 failed, 1 skipped"),
            Regressed,
            Problems,
        ),
        (Some(1), new, |r| r["moved"]["signals"][3]["verdict"] = json!("regressed"), Regressed, Problems),
        (Some(1), new, |r| r["moved"]["phase"] = json!("Failed"), Failed, Problems),
        (Some(1), "", |_| {}, Failed, Problems),
        (Some(1), old, |r| r["moved"]["phase"] = json!("RolledBack"), RolledBack, Problems),
        (
            Some(1),
            old,
            |r| (r["moved"]["from"], r["moved"]["to"]) = (json!("nftables"), json!("ipvs")),
            RolledBack,
            Problems,
        ),
        (Some(1), old, |r| *r = json!({"findings": [{"id": "a", "status": "block"}]}), Blocked, Incomplete),
        (Some(1), old, |r| *r = json!({}), NotMoved, Incomplete),
        (Some(60), new, |_| {}, StaleAgent, Incomplete),
        (None, new, |_| {}, NoAgent, Incomplete),
    ];
    for (n, (age, mode, change, outcome, verdict)) in cases.into_iter().enumerate() {
        let review = review("p", &[node("a", "", age, mode, &record(change))]);
        assert_eq!(
            (&review.pools[0].outcomes, review.verdict),
            (&[(outcome, 1)].into(), verdict),
            "case {n}"
        );
    }
    assert_eq!(review("p", &[]).verdict, Incomplete);
}

#[test]
fn a_thousand_nodes_fit_a_page_that_names_the_worst() {
    let nodes = Vec::from_iter((0..1000).map(|n| {
        let record = record(|r| {
            let seconds = if n == 432 { 0.5 } else { 0.128 };
            r["moved"]["signals"][0]["after"] = json!(format!("at most {seconds} s (100 samples)"));
            if n < 100 {
                (r["moved"]["phase"], r["moved"]["message"]) =
                    (json!("Failed"), json!(format!("Reason {n}.")));
            }
        });
        node(&format!("n{n}"), "", Some(1), "nftables", &record)
    }));
    let review = review("p", &nodes);
    let text = markdown::render(&compose::document(&review, false));
    assert!(text.lines().count() < 70 && text.len() < 4000, "{text}");
    for expected in [
        "**Problems: 1000 of 1000 nodes in nftables mode; 100 failed.**",
        "| Sync latency, p99 | 1000 passed | 1 | at most 0.5 s (100 samples) | n432 |",
        "| **90 failed** |",
    ] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
    assert_eq!(markdown::render(&compose::document(&review, true)).matches("| Reason ").count(), 100);
}

#[test]
fn markdown_shows_anything_but_plain_words_as_code() {
    for (raw, expected) in [
        ("at most 0.5 s (9 samples), 0.00/s", "at most 0.5 s (9 samples), 0.00/s"),
        ("[a](b) <i> *c*", "`[a](b) <i> *c*`"),
        ("https://example.invalid", "`https://example.invalid`"),
        ("WWW.example.invalid", "`WWW.example.invalid`"),
        ("@team", "`@team`"),
        ("` <b> ``", "``` ` <b> `` ```"),
        ("a\n# b\x1b", "`a\\n# b\\u{1b}`"),
    ] {
        assert_eq!(markdown::text(raw), expected);
    }
}

#[test]
fn hostile_text_stays_text() {
    const HOSTILE: &str = "</td><script>x</script>\"|\\|\n# h\x1b[2J\u{202e}";
    let record = record(|r| {
        r["findings"] = json!([{"id": HOSTILE, "status": "warn", "summary": HOSTILE}]);
        r["moved"]["signals"] =
            json!([{"name": HOSTILE, "before": HOSTILE, "after": HOSTILE, "verdict": "pass"}]);
        r["moved"]["phase"] = json!("Failed");
        ["message", "parity"].into_iter().for_each(|field| r["moved"][field] = json!(HOSTILE));
    });
    let document =
        compose::document(&review(HOSTILE, &[node(HOSTILE, "", Some(1), "nftables", &record)]), false);
    let (page, text) = (html::render(&document), markdown::render(&document));
    assert!(page.matches("&lt;script&gt;").count() > 10 && !page.contains("<script"), "{page}");
    assert!(!format!("{page}{text}").contains(['\x1b', '\u{202e}']));
    let outside_code = text.split('`').step_by(2).collect::<String>();
    assert!(text.contains("<script>") && !outside_code.contains('<') && !text.contains("\n# h"), "{text}");
    for table in text.split("\n\n").filter(|block| block.starts_with('|')) {
        let bars = Vec::from_iter(table.lines().map(|row| row.replace("\\|", "").matches('|').count()));
        assert!(bars.iter().all(|count| *count == bars[0]) && !table.contains("\\\\|"), "{table}");
    }
}
