//! What an operator sees, from a blocked node to a finished move, without opening an annotation.

use proxyshift_lab::{Host, Lab, NODE_NAME, Pod, Proxy, Service, Signal, Traffic, eventually, provision};
use serde_json::{Value, json};

use crate::agent_support::*;

/// Loads the report, and puts what the browser made of it in its own title.
const VIEWER: &str = r#"<iframe src="report.html" width="1280" height="900" onload="
    const page = this.contentDocument, style = this.contentWindow.getComputedStyle(page.querySelector('#verdict'));
    document.title = encodeURIComponent(JSON.stringify({
        text: page.body.innerText,
        ground: style.backgroundColor.match(/\d+/g).map(Number),
        marked: page.querySelectorAll('.open, .bad').length,
        overflows: [page.documentElement, ...page.querySelectorAll('div')].some(box => box.scrollWidth > box.clientWidth),
    })).replaceAll('%', '=')"></iframe>"#;

fn in_a_browser(operator: &Host) -> Value {
    provision::browser().unwrap();
    operator.write("viewer.html", VIEWER);
    let page = operator.sh("kubectl proxyshift report -o html >report.html
        chromium --headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run \
            --user-data-dir=/run/chromium --allow-file-access-from-files --dump-dom \"file://$PWD/viewer.html\"");
    let title = page.split("<title>").nth(1).and_then(|rest| rest.split('<').next()).expect(&page);
    let bytes = title
        .split('=')
        .skip(1)
        .flat_map(|part| [u8::from_str_radix(&part[..2], 16).unwrap()].into_iter().chain(part[2..].bytes()));
    serde_json::from_slice(&Vec::from_iter(bytes)).unwrap()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_blocked_node_leads_to_its_cause_the_fix_and_a_green_report() {
    let lab = Lab::new();
    lab.api.create([Service::probe(), Service::new("web", "10.96.0.11", &[Pod::A]).node_port(30080)]);
    let proxy = || Proxy::mode("iptables").config("nodePortAddresses: [0.0.0.0/0]");
    lab.start_proxy(proxy());
    lab.sh("iptables -P FORWARD DROP
            for way in -s -d; do iptables -A FORWARD $way 10.244.0.0/16 -i pod-+ -j ACCEPT; done");
    let script = lab.write("switch.sh", lab.restart_command(proxy()));
    let (pod, options) = (deploy(&lab), format!("--exec 'sh {}'", script.display()));
    let (agent, operator) = (start(&pod, &options), operator(&lab));
    let run = |args: &str| {
        let output = operator.try_sh(&format!("kubectl proxyshift {args}"));
        println!("$ kubectl proxyshift {args}\n{}{}", output.stdout, output.stderr);
        output
    };

    eventually("the agent has checked", || condition(&lab, "NFTablesMigrationBlocked")["status"] == "True");
    run("status").success().says("Cannot move yet: node1. For the cause: kubectl proxyshift check");
    shows_readiness(&lab);
    run("check no-such-node").exits(1).says("no-such-node");
    let blocked = run("check")
        .exits(1)
        .says("block forward-policy on node1")
        .says("to NodePort")
        .says("after: dropped");
    let blocked = blocked.says("kubectl proxyshift explain forward-policy");
    let explained = run("explain Forward-Policy").success().says("What to do:").stdout;
    assert_eq!(lab.proxyshift("explain forward-policy").success().stdout, explained);
    assert!(!lab.proxyshift("check").exits(1).says("checks passed").stdout.contains("kernel-version"));
    lab.proxyshift("check --all").says("kernel-version");
    let fix = blocked.stdout.lines().filter(|line| line.starts_with("ip"));
    lab.sh(&Vec::from_iter(fix).join("\n"));
    run("check node1").success().says("1 of 1 node can move to nftables mode.");

    run("rollout --probes none </dev/null")
        .exits(1)
        .says("This is context lab, cluster lab at https://192.168.50.1:6443.");
    let _traffic = lab.client.traffic(Traffic { new_per_second: 10, ..Traffic::probe() });
    let rollout = "rollout --probes none --soak 16s --yes";
    let first = spawn_plugin(&lab, rollout);
    prints(&first, "node1: Soaking for 16s; 0 of 1 done (10 s so far)");
    first.signal(Signal::SIGINT);
    let first =
        first.wait().exits(130).says("This goes on without us, and ends by itself: node1: Soaking for 16s");
    assert!(
        !first
            .says("Run the same command to go on")
            .says("node1: Watching real traffic")
            .stdout
            .contains('\x1b')
    );
    run("check").exits(3).says("It is busy");
    run(rollout).success().says("1 node moved");

    let seen = in_a_browser(&operator);
    let [red, green, blue] = [0, 1, 2].map(|n| seen["ground"][n].as_u64().unwrap());
    assert!(green > red && green > blue && seen["marked"] == 0 && seen["overflows"] == false, "{seen:#}");
    for words in [
        "Passed: 1 of 1 node",
        "Starting the standby",
        "flows tried, ",
        "answered on the new rules",
        "proxyshift for admin",
    ] {
        assert!(seen["text"].as_str().unwrap().contains(words), "no {words} in {seen:#}");
    }

    let terminal = operator
        .try_sh("TERM=xterm script -qec 'stty cols 120; kubectl proxyshift rollback --yes' /dev/null")
        .success();
    assert!(terminal.stdout.contains("] 00:00:0") && terminal.stdout.contains("0 of 1 done"), "{terminal}");
    lab.write(
        "switch.sh",
        format!(
            "[ $PROXYSHIFT_MODE = iptables ] || {{ echo no such unit; exit 4; }}\n{}",
            lab.restart_command(proxy())
        ),
    );
    lab.api.kubectl("annotate node node1 proxyshift.dev/waive=conntrack").success();
    run(rollout).exits(1).says("kubectl proxyshift history node1");
    lab.api.kubectl("annotate --overwrite node node1 proxyshift.dev/request=cleanup").success();
    lab.api.agent_outcome("cleanup");

    agent.stop();
    lab.env("SUDO_USER", "operator").proxyshift("cleanup --apply").success();
    let _agent = start(&pod, &options);
    let history = eventually("the history is whole", || {
        let all = plugin(&lab, "history -o json").success().json()["nodes"][NODE_NAME].take();
        (all.as_array().unwrap().len() == 5).then_some(all)
    });
    assert_eq!(lab.proxyshift("history -o json").success().json()["history"], history);
    let outline = Vec::from_iter(
        history
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| json!([entry["action"], entry["phase"], entry["asked_by"]])),
    );
    let expected = json!([
        ["migrate", "Succeeded", "proxyshift for admin"],
        ["rollback", "Succeeded", "proxyshift for admin"],
        ["migrate", "RolledBack", "proxyshift for admin"],
        ["cleanup", "Succeeded", "kubectl-annotate"],
        ["cleanup", "Succeeded", "operator, on the node"],
    ]);
    assert_eq!(json!(outline), expected);
    run("history node1")
        .success()
        .says("no such unit")
        .says("conntrack")
        .says("Restarting kube-proxy")
        .says("(failed)");
    run("history").success().says("migrate, iptables to nftables");
    several_contexts(&operator);
    completion(&operator);
}

fn shows_readiness(lab: &Lab) {
    for (status, words) in [("False", "NotReady   not ready"), ("True", "Ready    ready")] {
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        let pod = format!("/api/v1/namespaces/proxyshift/pods/agent-{NODE_NAME}");
        lab.api.patch(&pod, json!({"metadata": {"labels": {"app.kubernetes.io/name": "proxyshift"}}}));
        lab.api.patch(&format!("{pod}/status"), ready.clone());
        let kind = "--subresource status --type strategic";
        lab.api.kubectl(&format!("patch node {NODE_NAME} {kind} -p '{ready}'")).success();
        plugin(lab, "status").says(words);
    }
}

fn several_contexts(operator: &Host) {
    let run = |args: &str| operator.try_sh(&format!("kubectl proxyshift {args} --kubeconfig three"));
    operator.sh("cp \"$KUBECONFIG\" three; export KUBECONFIG=three
        kubectl config set-cluster closed --server=https://127.0.0.1:1
        kubectl config set-context closed --cluster=closed --user=lab
        kubectl config set-context again --cluster=lab --user=lab");
    let both = run("status --contexts lab,again -o json").success().json();
    assert_eq!([0, 1].map(|n| both["contexts"][n]["nodes"][0]["mode"].clone()), ["iptables"; 2]);
    run("status --all-contexts").exits(3).says("Context again").says("Could not look");
    assert_eq!(run("report --contexts lab,again -o json").success().json()["verdict"], "problems");
    run("report --all-contexts")
        .exits(3)
        .says("0 of 3 clusters passed")
        .says("## Context lab")
        .says("Could not look");
}

fn completion(operator: &Host) {
    operator.sh("ln -s kubectl-proxyshift bin/kubectl_complete-proxyshift");
    for (typed, completed) in
        [("his", "history\n"), ("explain forw", "forward-policy\n"), ("check --to n", "nftables\n")]
    {
        operator.try_sh(&format!("kubectl __complete proxyshift {typed}")).success().says(completed);
    }
    let script = "source <(proxyshift completion bash); COMP_WORDS=(proxyshift explain hook) COMP_CWORD=2
                  _proxyshift proxyshift hook explain; echo ${COMPREPLY[*]}";
    operator.run(&["bash", "-c", script], "").says("hook-order");
}
