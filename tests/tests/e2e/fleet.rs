//! The operator's story, on two nodes with real kubelets and kubeadm's own kube-proxy.

use proxyshift_lab::{Cluster, Traffic, eventually};

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_kubeadm_cluster_loses_no_connection() {
    let cluster = Cluster::new();
    let traffic = cluster.workload().clients.map(|client| client.traffic(Traffic::probe()));

    cluster.sh(r#"helm install proxyshift "$REPO/deploy/chart" -n proxyshift --create-namespace"#);
    cluster.kubectl("-n proxyshift rollout status daemonset/proxyshift --timeout 120s").success();
    for node in Cluster::NODES {
        eventually(&format!("{node} shows its mode"), || {
            cluster.get(&format!("node {node}"))["metadata"]["labels"]["proxyshift.dev/mode"] == "iptables"
        });
        let done = cluster.ask_agent(node, "check");
        assert!(done["phase"] == "Succeeded" && done["summary"]["verdict"] == "ready", "{done}");
        assert_eq!(cluster.kube_proxies(node), 1);
    }

    for report in traffic.map(|traffic| traffic.stop()) {
        assert!(report.new > 0 && report.established == 16, "{report:?}");
        assert!(report.new_failed == 0 && report.broken == 0, "{report:?}");
    }
}
