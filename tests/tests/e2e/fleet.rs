//! The operator's story, on two nodes with real kubelets and kubeadm's own kube-proxy.

use proxyshift_lab::{Cluster, Output, Traffic, eventually};
use serde_json::{Value, json};

const LABEL: &str = "proxyshift.dev/kube-proxy";

#[track_caller]
fn plugin(cluster: &Cluster, args: &str) -> Output {
    let output = cluster.kubectl(&format!("proxyshift {args}"));
    // A connection that fails is logged with its Unix time.
    let ended = std::time::UNIX_EPOCH.elapsed().unwrap();
    println!("$ kubectl proxyshift {args} (ended at {ended:.3?})\n{}{}", output.stdout, output.stderr);
    output
}

#[track_caller]
fn shows_modes(cluster: &Cluster, modes: [&str; 2]) {
    eventually(&format!("the nodes show {modes:?}"), || {
        let status = cluster.kubectl("proxyshift status -o json").json();
        [0, 1].map(|n| status["nodes"][n]["mode"].clone()) == modes
    });
    assert_eq!(Cluster::NODES.map(|node| cluster.kube_proxies(node)), [1, 1]);
}

fn running_proxies(cluster: &Cluster) -> String {
    cluster.sh(
        "kubectl -n kube-system get pods -l k8s-app=kube-proxy --field-selector status.phase=Running -o name",
    )
}

fn stock_spec(cluster: &Cluster) -> Value {
    cluster.get("-n kube-system daemonset kube-proxy")["spec"].clone()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_kubeadm_cluster_moves_and_loses_no_connection() {
    let cluster = Cluster::new();
    // A setting that nftables mode would drop, so the check must read the second ConfigMap.
    cluster.sh("kubectl -n kube-system get configmap kube-proxy -o json \
        | sed 's/masqueradeAll: false/masqueradeAll: true/' | kubectl replace -f -
        kubectl -n kube-system delete pods -l k8s-app=kube-proxy");
    let traffic = cluster.workload().clients.map(|client| client.traffic(Traffic::probe()));
    let original = stock_spec(&cluster);

    install(&cluster);
    prepare(&cluster);
    canary_and_rollback(&cluster);
    plugin(&cluster, "rollout --soak 1s --probes none --yes").success().says("Batch 2: n2");
    shows_modes(&cluster, ["nftables", "nftables"]);
    plugin(&cluster, "rollout --yes").success().says("Nothing is left to move");
    plugin(&cluster, "report").success().says("Passed: 2 of 2 nodes in nftables mode");
    bundle(&cluster);
    cluster.sh("kubectl -n kube-system get configmap kube-proxy -o json \
        | sed 's/configSyncPeriod: 0s/configSyncPeriod: 11m/' | kubectl replace -f -");
    plugin(&cluster, "finalize --dry-run")
        .success()
        .says("configSyncPeriod was changed in ConfigMap kube-proxy");
    finalize(&cluster, &original, "nftables");
    assert!(cluster.get("-n kube-system configmap kube-proxy").to_string().contains("configSyncPeriod: 11m"));

    let pods = running_proxies(&cluster);
    cluster.kubeadm_upgrade_addon().success();
    plugin(&cluster, "prepare --yes").success().says("already names nftables mode");
    assert_eq!((running_proxies(&cluster), stock_spec(&cluster)), (pods, original.clone()));
    plugin(&cluster, "rollback --yes").exits(1).says("prepare --to iptables");
    plugin(&cluster, "prepare --to iptables --yes").success();
    plugin(&cluster, "rollout --to iptables -l pool=main --soak 0 --probes none --yes").success();
    shows_modes(&cluster, ["nftables", "iptables"]);

    for report in traffic.map(|traffic| traffic.stop()) {
        println!("{report:?}");
        assert!(report.new > 0 && report.established == 16, "{report:?}");
        assert!(report.new_failed == 0 && report.broken == 0, "{report:?}");
    }
    // The emergency rollback, which may lose connections. Then finalize only has a split to undo.
    cluster.kubectl(&format!("label node n2 {LABEL}-")).success();
    shows_modes(&cluster, ["nftables", "nftables"]);
    // The label shows a mode before its first sync, and a restart is refused until that.
    let mut checks = 0..;
    eventually("n2 can be restarted", || {
        cluster.ask_agent("n2", &format!("check@{}", checks.next().unwrap()))["phase"] == "Succeeded"
    });
    finalize(&cluster, &original, "nftables");
    // kubeadm's original file still names the old mode.
    cluster.kubeadm_init_addon().success();
    plugin(&cluster, "status").exits(1).says("its next start would be in iptables mode");
    plugin(&cluster, "report").success().says("2 about to revert");
    plugin(&cluster, "uninstall --yes").exits(1).says("next start would be in another mode");
    cluster.sh("kubectl -n kube-system get configmap kube-proxy -o json \
        | sed 's/mode: iptables/mode: nftables/' | kubectl replace -f -");
    eventually("the drift has gone", || cluster.kubectl("proxyshift status").code == 0);
    uninstall(&cluster);
}

fn install(cluster: &Cluster) {
    plugin(cluster, "audit").success().says("iptables").says("To move this kubeadm cluster");
    plugin(cluster, "status").success().says("2 without an agent");
    plugin(cluster, "rollout --yes").exits(1).says("have no agent");
    cluster.sh(r#"helm install proxyshift "$REPO/deploy/chart" -n proxyshift --create-namespace"#);
    cluster.kubectl("-n proxyshift rollout status daemonset/proxyshift --timeout 120s").success();
    shows_modes(cluster, ["iptables", "iptables"]);
    plugin(cluster, "audit").success().says("config-carry-over");

    let token = cluster.sh("kubectl -n proxyshift exec $(kubectl -n proxyshift get pods -l app.kubernetes.io/name=proxyshift --field-selector spec.nodeName=n1 -o name) \
        -- sh -c 'read -r token </var/run/secrets/kubernetes.io/serviceaccount/token; echo $token'");
    let send = |node: &str, part: &str, patch: Value| {
        let server = cluster.sh("kubectl config view -o jsonpath='{.clusters[0].cluster.server}'");
        let (url, bearer) = (
            format!("{}/api/v1/nodes/{node}{part}?dryRun=All", server.trim()),
            format!("Authorization: Bearer {}", token.trim()),
        );
        let kind = "Content-Type: application/strategic-merge-patch+json";
        let curl = [
            "curl",
            "--disable",
            "-sSk",
            "-X",
            "PATCH",
            "-H",
            kind,
            "-H",
            &bearer,
            "--data-binary",
            "@-",
            &url,
        ];
        cluster.run(&curl, &patch.to_string()).success().json()
    };
    let mode = json!({"metadata": {"labels": {"proxyshift.dev/mode": "ipvs"}}});
    assert_eq!(send("n1", "/status", mode.clone())["kind"], "Node");
    eventually("the policy applies", || send("n2", "/status", mode.clone())["status"] == "Failure");
    let taint = json!({"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}});
    assert_eq!(send("n1", "", taint.clone())["code"], 403);
    assert_eq!(send("n1", "/status", taint)["spec"]["taints"], Value::Null);
}

fn prepare(cluster: &Cluster) {
    let (pods, spec) = (running_proxies(cluster), stock_spec(cluster));
    plugin(cluster, "rollout --yes").exits(1).says("is not split");
    cluster.kubectl(&format!("label node n2 {LABEL}=nftables")).success();
    plugin(cluster, "prepare --yes").exits(1).says("would change mode with no handover: n2");
    cluster.kubectl(&format!("label node n2 {LABEL}-")).success();
    cluster.kubectl("-n kube-system create configmap kube-proxy-ipvs").success();
    plugin(cluster, "finalize --yes").success().says("not split");
    plugin(cluster, "prepare --to ipvs --yes").exits(1).says("not proxyshift's");
    plugin(cluster, "prepare --dry-run").success().says("+mode: nftables").says("+  masqueradeAll: true");
    plugin(cluster, "prepare </dev/null").exits(1).says("give --yes");
    cluster.sh("kubectl proxyshift prepare --print | kubectl apply --server-side --force-conflicts --dry-run=server -f -");
    assert_eq!(stock_spec(cluster), spec);

    plugin(cluster, "prepare --yes").success().says("`kubectl rollout restart` does nothing");
    plugin(cluster, "prepare --yes").success().says("is whole");
    plugin(cluster, "uninstall --yes").exits(1).says("the cluster is split");
    let managed = cluster.get("-n kube-system daemonsets,configmaps --show-managed-fields").to_string();
    assert!(managed.contains(r#""manager":"proxyshift""#) && !managed.contains(r#""manager":"unknown""#));
    // kube-proxy's start must depend on nothing of ours.
    let second = cluster.get("-n kube-system daemonset kube-proxy-nftables");
    for part in ["containers", "initContainers"] {
        assert_eq!(second["spec"]["template"]["spec"][part], spec["template"]["spec"][part]);
    }
    assert_eq!(running_proxies(cluster), pods);
}

fn canary_and_rollback(cluster: &Cluster) {
    let canary = plugin(cluster, "rollout -l pool=canary --soak 2s --yes -o json").success().json();
    let summary = &canary["nodes"]["n1"]["summary"];
    assert!(
        summary["probes_after"].as_str().unwrap().ends_with(" passed, 0 failed, 0 skipped"),
        "{canary:#}"
    );
    shows_modes(cluster, ["nftables", "iptables"]);
    plugin(cluster, "verify -l pool=canary --against pool=main --yes").success();
    plugin(cluster, "finalize --yes").exits(1).says("would change with no handover: n2");

    cluster.kubeadm_upgrade_addon().success();
    plugin(cluster, "status").exits(1).says("Drift: DaemonSet kube-proxy does not leave out");
    plugin(cluster, "rollout --yes").exits(1).says("the split is not whole");
    assert_eq!(cluster.ask_agent("n1", "check@erased")["phase"], "Succeeded");
    let (_, metrics) = cluster.node("n1").http_get("http://127.0.0.1:19249/metrics").unwrap();
    assert!(
        metrics.contains("split_fault{fault=\"erased\"} 1") && metrics.contains("kube_proxy_processes 1")
    );
    eventually("the stock pod waits beside the second", || {
        cluster.sh("kubectl -n kube-system get pods -l k8s-app=kube-proxy").contains("Pending")
    });
    shows_modes(cluster, ["nftables", "iptables"]);
    // The way back needs no repair.
    plugin(cluster, "rollback -l pool=canary --yes").success().says("1 node moved to iptables mode");
    shows_modes(cluster, ["iptables", "iptables"]);
    plugin(cluster, "rollback --yes").success().says("No selected node has a move to undo");
    plugin(cluster, "prepare --yes").success();

    // On the DaemonSet that has no pod, which this would restart.
    cluster.kubectl(r#"-n kube-system patch daemonset kube-proxy-nftables -p '{"spec":{"updateStrategy":{"type":"RollingUpdate"}}}'"#).success();
    plugin(cluster, "status").exits(1).says("no longer under OnDelete");
    plugin(cluster, "prepare --yes").success();
}

fn bundle(cluster: &Cluster) {
    cluster.kubectl("annotate node n1 k3s.io/node-args=hunter2").success();
    plugin(cluster, "bundle n1").success().says("Wrote proxyshift-n1.tar.gz");
    let names = cluster.sh("mkdir bundle; tar -xvzf proxyshift-n1.tar.gz -C bundle");
    for name in [
        "history.json",
        "kube-proxy.log",
        "cluster/agent.log",
        "cluster/node.json",
        "cluster/kube-proxy.json",
    ] {
        assert!(names.lines().any(|line| line == name), "{names}");
    }
    cluster.try_sh("grep -rE 'hunter2|eyJ|BEGIN|certificate-authority' bundle").exits(1);
    cluster.proxyshift("rehearse --to iptables --bundle proxyshift-n1.tar.gz").says("flows tried");
}

fn finalize(cluster: &Cluster, original: &Value, mode: &str) {
    plugin(cluster, "finalize --yes").success().says("Succeeded. kube-proxy restarted in").says("--config");
    shows_modes(cluster, [mode, mode]);
    assert_eq!(stock_spec(cluster), *original);
    let all =
        cluster.sh("kubectl -n kube-system get daemonsets,configmaps,controllerrevisions,pods,nodes -o yaml");
    for trace in [LABEL, "kube-proxy-nftables", "kube-proxy-iptables"] {
        assert!(!all.contains(trace), "{trace} in {all}");
    }
}

fn uninstall(cluster: &Cluster) {
    plugin(cluster, "uninstall --yes").success();
    let nodes = cluster.get("nodes").to_string();
    for trace in ["proxyshift.dev/", "KubeProxyResidue", "NFTablesMigrationBlocked"] {
        assert!(!nodes.contains(trace), "{trace} in {nodes}");
    }
    let kinds = "customresourcedefinitions,deployments,daemonsets,leases,clusterroles,roles,serviceaccounts,validatingadmissionpolicies";
    assert_eq!(cluster.get(&format!("{kinds} -A -l app.kubernetes.io/name=proxyshift"))["items"], json!([]));
    assert_eq!(cluster.sh("helm list -A -q").trim(), "");
    for node in Cluster::NODES {
        assert!(!cluster.node(node).sh("nft list tables").contains("proxyshift"));
    }
}
