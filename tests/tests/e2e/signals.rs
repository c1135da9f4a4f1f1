//! The signals of real kube-proxy, before a move and through its soak.

use std::{fs, os::unix::fs::PermissionsExt, thread::sleep, time::Duration};

use proxyshift_lab::{Lab, Pod, Process, Proxy, Service, Signal, eventually};
use serde_json::Value;

use crate::{agent_support::*, handover::assert_settled};

const CRITERIA: &str = "--min-samples 3 --breach-for 1s";

fn proxy() -> Proxy {
    Proxy::mode("iptables").config("iptables: {minSyncPeriod: 10ms}\nnftables: {minSyncPeriod: 10ms}")
}

/// Changes endpoints, with the annotation that kube-proxy times network programming from.
fn churn(lab: &Lab, mut goes_on: impl FnMut(usize) -> bool) {
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    let list = lab.api.get(&format!("{slices}?labelSelector=kubernetes.io/service-name=edge"));
    let slice = format!("{slices}/{}", list["items"][0]["metadata"]["name"].as_str().unwrap());
    for round in (0..).take_while(|round| goes_on(*round)) {
        let now = lab.sh("date -u +%FT%T.%NZ");
        let change = serde_json::json!({
            "metadata": {"annotations": {"endpoints.kubernetes.io/last-change-trigger-time": now.trim()}},
            "endpoints": [{"addresses": [format!("10.244.0.{}", 3 + round % 2)]}],
        });
        lab.api.patch(&slice, change);
        sleep(Duration::from_millis(100));
    }
}

fn soaking(lab: &Lab, options: &str) -> Process {
    let migration = lab.spawn_proxyshift(&format!("migrate {options} -o json"));
    eventually("the soak", || !migration.is_running() || migration.stderr().contains("Soaking"));
    assert!(migration.stderr().contains("Soaking"), "{}{}", migration.stdout(), migration.stderr());
    migration
}

#[track_caller]
fn assert_verdict(report: &Value, name: &str, verdict: &str) {
    let signal = report["signals"].as_array().unwrap().iter().find(|signal| signal["name"] == name);
    assert_eq!(signal.unwrap()["verdict"], verdict, "{report:#}");
}

#[test]
#[ignore = "needs root"]
fn a_soak_passes_with_enough_samples_outlives_a_crash_and_rolls_a_slow_mode_back() {
    let lab = Lab::new();
    lab.api.create([Service::probe(), Service::new("edge", "10.96.0.13", &[Pod::A])]);
    lab.start_proxy(proxy());
    // The first directory on the new kube-proxy's PATH gets an nft that can be slowed down.
    let (exec, slow) = (lab.restart_command(proxy()), lab.path("slow"));
    let wrapper = format!("{}/nft", exec.trim_start_matches("PATH=").split(':').next().unwrap());
    let (flag, nft) = (slow.display(), lab.sh("command -v nft"));
    fs::write(&wrapper, format!("#!/bin/sh\n[ ! -e {flag} ] || sleep 0.6\nexec {} \"$@\"\n", nft.trim()))
        .unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    let exec = format!("--exec '{exec}'");

    // The limits are wide, as a busy machine is no regression.
    churn(&lab, |round| round < 8);
    let migration = soaking(&lab, &format!("{exec} {CRITERIA} --soak 3s --latency-slack 10s"));
    churn(&lab, |_| migration.is_running());
    let report = migration.wait().success().json();
    for name in ["sync-p99", "programming-p99", "conntrack-entries"] {
        assert_verdict(&report, name, "pass");
    }
    assert_verdict(&report, "hairpin", "not enough data");

    let quiet = lab.proxyshift(&format!("migrate --to iptables {exec}")).success().stdout;
    println!("{quiet}");
    assert!(quiet.contains("none seen") && !quiet.contains("sync-p99"));

    // Neither Ctrl-C nor a crash changes the mode, or passes for a verdict.
    churn(&lab, |round| round < 8);
    let migration = soaking(&lab, &format!("{exec} --soak 1h"));
    migration.signal(Signal::SIGINT);
    migration.wait().exits(1).says("no verdict, and kube-proxy stays in nftables mode");
    let pod = deploy(&lab);
    let agent = start(&pod, "--soak 1h");
    lab.api.annotate(REQUEST, "migrate");
    eventually("the agent soaks", || status(&lab)["step"] == "soak");
    agent.kill();
    assert_settled(&lab, "nftables");
    let agent = start(&pod, "--soak 1h");
    eventually("the agent soaks again", || agent.stderr().contains("Soaking"));
    agent.kill();

    let migration =
        soaking(&lab, &format!("{exec} --min-samples 2 --breach-for 1s --soak 1m --latency-ratio 1"));
    lab.write("slow", "");
    churn(&lab, |_| migration.is_running() && !migration.stderr().contains("Turning back"));
    fs::remove_file(slow).unwrap();
    let output = migration.wait().exits(1);
    println!("{}", output.stderr);
    let report = output.json();
    assert_eq!(report["phase"], "RolledBack", "{report:#}");
    assert!(report["message"].as_str().unwrap().contains("-p99 regressed"), "{report:#}");
    assert_settled(&lab, "iptables");
    let agent = start(&pod, "--soak 1h");
    assert_eq!(lab.api.agent_outcome("migrate")["phase"], "RolledBack");
    agent.stop();

    // With nothing to restart kube-proxy, a breach can only be reported. Each request adds an entry.
    soaking(&lab, &format!("{exec} --soak 1h")).kill();
    let migration = soaking(&lab, "--soak 1m --breach-for 0 --entries-slack 0 --conntrack-ratio 1");
    eventually("the breach", || lab.proxy_metrics().is_some() && !migration.is_running());
    let output = migration.wait().exits(1).says("run `proxyshift rollback`");
    assert_eq!(output.json()["phase"], "Failed");
    assert_verdict(&output.json(), "conntrack-entries", "regressed");

    let migration = soaking(&lab, &format!("--to iptables {exec} --soak 1h"));
    lab.proxyshift("abort").success().says("has ended with no verdict");
    migration.wait().exits(1);
    assert_settled(&lab, "iptables");

    let migration = soaking(&lab, &format!("{exec} --soak 1h --breach-for 1s"));
    lab.stop_proxy();
    migration
        .wait()
        .exits(1)
        .says("The soak failed: kube-proxy no longer runs in nftables mode")
        .says("its log says");
}
