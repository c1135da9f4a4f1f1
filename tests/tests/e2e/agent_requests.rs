//! Requests on the Node: each runs once, whatever happens to the agent.

use std::{fs, os::unix::fs::DirBuilderExt};

use proxyshift_lab::{Backend, Capture, Lab, Proxy, Service, Signal, eventually, tcp};
use serde_json::json;

use crate::agent_support::*;

/// nftables mode, beside what iptables mode left in the backend that kube-proxy does not clean.
fn lab_with_residue() -> Lab {
    let lab = Lab::new();
    lab.api.create(Service::rich());
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    lab.start_proxy(Proxy::mode("nftables"));
    assert!(has_residue(&lab));
    lab
}

fn has_residue(lab: &Lab) -> bool {
    lab.sh("iptables-legacy-save").contains(":KUBE-SERVICES")
}

fn hold_lock(lab: &Lab) -> fs::File {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(lab.state_dir()).unwrap();
    let lock = fs::File::create(lab.state_dir().join("lock")).unwrap();
    lock.lock().unwrap();
    lock
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn plan_cleanup_and_restore_run_once_each_across_restarts() {
    let lab = lab_with_residue();
    let pod = deploy(&lab);
    let mut agent = start(&pod, "");
    eventually("the Node shows the mode and the residue", || {
        mode_label(&lab) == "nftables" && residue(&lab) == "True"
    });
    assert!(total(&scrape(&lab), r#"residue_objects{mode="iptables",kind="chain"}"#) > 20.0);

    for (request, left) in [("plan", true), ("cleanup@1", false), ("restore", true), ("cleanup@2", false)] {
        let done = lab.api.ask_agent(request);
        assert_eq!((&done["schema"], &done["phase"]), (&json!(1), &json!("Succeeded")), "{done}");
        assert_eq!(has_residue(&lab), left, "{done}");
        assert_eq!(residue(&lab), if left { "True" } else { "False" });
        assert_eq!(lab.client.ask(tcp("10.96.0.12:80")).backend(), Some("a"));
        agent.stop().success();
        agent = start(&pod, "");
    }
    assert_eq!(total(&scrape(&lab), "residue_objects"), 0.0);

    // An earlier value shows its earlier outcome, however it is spelled.
    let again = lab.api.ask_agent(" RESTORE ");
    assert!(again["step"] == "repeated" && !has_residue(&lab), "{again}");

    // With the state directory lost, the Node's status still holds the latest value back.
    let done = lab.api.ask_agent("cleanup@3");
    agent.stop().success();
    fs::remove_dir_all(lab.state_dir()).unwrap();
    lab.backend(Backend::Legacy).load(Capture::Iptables);
    let _agent = start(&pod, "");
    eventually("the new residue is seen", || residue(&lab) == "True");
    assert_eq!(status(&lab), done);

    let rejected = lab.api.ask_agent("clean up");
    assert_eq!(rejected["phase"], "Rejected");
    assert!(rejected["message"].as_str().unwrap().contains("cleanup[:MODE], restore"), "{rejected}");
    assert!(has_residue(&lab));
    let events = eventually("the last Event exists", || {
        Some(request_events(&lab)).filter(|events| events.contains(&"Rejected clean up".into()))
    });
    let ran =
        ["plan", "cleanup@1", "restore", "cleanup@2", "cleanup@3"].map(|name| format!("Succeeded {name}"));
    assert_eq!(events[..events.len() - 1], ran);

    lab.api.annotate(REQUEST, &"\"".repeat(10_000));
    eventually("it is rejected", || {
        status(&lab)["message"].as_str().unwrap().contains("longer than 200 bytes")
    });
    assert!(lab.api.annotation(STATUS).unwrap().len() < 8192);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn requests_wait_their_turn_and_outlive_a_crash_without_the_api() {
    let lab = lab_with_residue();
    let pod = deploy(&lab);
    let agent = start(&pod, "");
    let waits = |request: &str| {
        lab.api.annotate(REQUEST, request);
        eventually("it waits", || status(&lab)["request"] == request && status(&lab)["step"] == "waiting");
        assert_eq!(status(&lab)["phase"], "Running");
    };

    let lock = hold_lock(&lab);
    waits("cleanup@1");
    lab.api.annotate(REQUEST, "restore@1");
    lab.api.annotate(REQUEST, "plan@1");
    assert!(has_residue(&lab));
    drop(lock);
    eventually("all three have run", || request_events(&lab).len() == 3);
    assert_eq!(request_events(&lab), ["Succeeded cleanup@1", "Succeeded restore@1", "Succeeded plan@1"]);

    let lock = hold_lock(&lab);
    waits("cleanup@2");
    agent.kill();
    lab.api.stop();
    drop(lock);
    assert!(has_residue(&lab));
    let agent = pod.spawn_proxyshift("agent");
    eventually("the cleanup is finished", || !has_residue(&lab));
    assert_eq!((code(&lab, "healthz"), code(&lab, "readyz")), (Some(200), Some(503)));
    lab.api.start();
    eventually("the Node learns of it", || status(&lab)["phase"] == "Succeeded");
    assert!(status(&lab)["message"].as_str().unwrap().starts_with("Resumed"), "{}", status(&lab));
    agent.signal(Signal::SIGINT);
    agent.wait().success();
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_request_that_cannot_be_recorded_changes_nothing() {
    let lab = lab_with_residue();
    lab.sh("mkdir /run/state; mount -t tmpfs -o ro,mode=700 none /run/state");
    let _agent = start(&deploy(&lab), "--state-dir /run/state");
    let failed = lab.api.ask_agent("cleanup");
    assert!(
        failed["phase"] == "Failed" && failed["message"].as_str().unwrap().contains("Read-only"),
        "{failed}"
    );
    assert!(has_residue(&lab));
    assert_eq!(lab.api.ask_agent("plan")["phase"], "Succeeded");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_request_killed_halfway_is_finished_by_the_next_start() {
    let lab = lab_with_residue();
    let pod = deploy(&lab);
    let legacy = || lab.dump().matching("tables-legacy");
    let before = legacy();
    // Kills the agent between the two families.
    lab.write("fatal/ip6tables-legacy-restore", "#!/bin/sh\n[ $1 = --version ] || kill -KILL $PPID\n");
    let doomed = pod.env("PATH", lab.sh("chmod +x fatal/*; printf %s \"$PWD/fatal:$PATH\""));

    for (request, left) in [("cleanup", false), ("restore", true)] {
        let agent = start(&doomed, "");
        lab.api.annotate(REQUEST, request);
        agent.wait().exits(128 + 9);
        let agent = start(&pod, "");
        let done = lab.api.ask_agent(request);
        assert_eq!(done["phase"], "Succeeded", "{done}");
        assert!(done["message"].as_str().unwrap().starts_with("Resumed"), "{done}");
        assert_eq!(legacy().contains("KUBE-SERVICES"), left, "{done}");
        agent.stop().success();
    }
    legacy().assert_same(&before);
}
