//! A kubeadm cluster that is changed by commits alone, while a loop applies them as Argo CD's self-heal does.

use std::{fs, time::Duration};

use proxyshift_lab::{Cluster, RunningTraffic, Traffic, eventually, eventually_within};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("../../../deploy/gitops/rollout.yaml");
const SELF_HEAL: &str = r#"
    mkdir applied
    while sleep 2; do
        rm -rf head
        flock repo cp -r repo head
        kubectl apply --server-side --force-conflicts --field-manager argocd-controller -f head >/dev/null || continue
        for file in applied/*.json; do
            [ ! -e "$file" ] || [ -e "head/${file#*/}" ] || kubectl delete --ignore-not-found -f "$file"
        done
        rm -r applied
        mv head applied
    done"#;

struct Repository<'a> {
    cluster: &'a Cluster,
    rollout: Value,
}

impl<'a> Repository<'a> {
    /// Installs the chart, and commits kube-proxy's ConfigMap and DaemonSet, which it also gives.
    fn adopt(cluster: &'a Cluster) -> (Self, [Value; 2]) {
        cluster.sh(r#"helm install proxyshift "$REPO/deploy/chart" -n proxyshift --create-namespace --set soak=1s --wait; mkdir repo"#);
        cluster.spawn(SELF_HEAL).detach();
        let repo =
            Repository { cluster, rollout: serde_saphyr::from_str(&EXAMPLE.replace("1h", "2s")).unwrap() };
        let stock = ["configmap", "daemonset"].map(|kind| {
            let mut object = cluster.get(&format!("-n kube-system {kind} kube-proxy"));
            object["metadata"] =
                json!({"name": "kube-proxy", "namespace": "kube-system", "labels": object["metadata"]["labels"]});
            object.as_object_mut().unwrap().remove("status");
            object
        });
        repo.commit(&stock, "");
        (repo, stock)
    }

    /// Returns once it has been applied.
    #[track_caller]
    fn commit(&self, objects: &[Value], removed: &str) {
        let lock = fs::File::open(self.cluster.path("repo")).unwrap();
        lock.lock().unwrap();
        for object in objects {
            let [kind, name] =
                [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap());
            self.cluster.write(&format!("repo/{kind}-{name}.json"), object.to_string());
        }
        self.cluster.sh(&format!("cd repo; rm -f {removed}"));
        drop(lock);
        eventually("the commit is applied", || self.cluster.try_sh("diff -r repo applied").code == 0);
    }

    #[track_caller]
    fn printed(&self, command: &str) -> Vec<Value> {
        let list = self.cluster.kubectl(&format!("proxyshift {command} --print -o json")).success().json();
        list["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn set(&mut self, field: &str, value: Value) {
        self.rollout["spec"][field] = value;
        self.commit(std::slice::from_ref(&self.rollout), "");
    }

    #[track_caller]
    fn reaches(&self, phase: &str, modes: [&str; 2]) {
        eventually_within(Duration::from_secs(900), &format!("the rollout is {phase}"), || {
            let Value::Object(object) = self.cluster.get("proxyrollout to-nftables") else { return false };
            let status = &object["status"];
            assert!(status["phase"] != "NodesFailed", "{status:#}");
            status["observedGeneration"] == object["metadata"]["generation"] && status["phase"] == phase
        });
        let mode = |node| {
            self.cluster.get(&format!("node {node}"))["metadata"]["labels"]["proxyshift.dev/mode"].take()
        };
        assert_eq!(Cluster::NODES.map(mode), modes);
    }
}

fn proxy_pods(cluster: &Cluster) -> Vec<String> {
    let names = cluster.sh("kubectl -n kube-system get pods -l k8s-app=kube-proxy -o name");
    names.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn commits_alone_move_a_cluster_there_and_back_and_lose_nothing() {
    let cluster = Cluster::new();
    let traffic = cluster.workload().clients.map(|client| client.traffic(Traffic::probe()));
    let (mut repo, stock) = Repository::adopt(&cluster);
    cluster
        .kubectl("proxyshift prepare --yes")
        .exits(1)
        .says("Argo CD applies")
        .says("prepare --to nftables --print");
    repo.set("paused", json!(false));
    repo.reaches("NotPrepared", ["iptables", "iptables"]);
    repo.commit(&repo.printed("prepare"), "");
    repo.reaches("AwaitingApproval", ["nftables", "iptables"]);
    cluster.kubectl("get proxyrollouts").success().says("AwaitingApproval   canary   1/2");
    cluster.kubectl("proxyshift rollback --yes").exits(1).says("`rollBack: true`");

    repo.set("rollBack", json!(true));
    repo.reaches("Complete", ["iptables", "iptables"]);
    repo.set("rollBack", json!(false));
    eventually("the canary moves again", || {
        cluster.get("proxyrollout to-nftables")["status"]["nodes"]["moving"] == 1
    });
    let killed = Cluster::NODES
        .map(|node| cluster.node(node).try_sh("kill -9 $(pgrep -f '^[^ ]*/proxyshift controller')").code);
    assert!(killed.contains(&0));
    repo.reaches("AwaitingApproval", ["nftables", "iptables"]);

    let mut node = cluster.get("node n2");
    node["metadata"] = json!({"name": "n2", "labels": node["metadata"]["labels"]});
    cluster.write("n2.json", node.to_string());
    cluster.sh("kubectl replace --force -f n2.json");
    repo.set("approved", json!(["canary"]));
    cluster.kubectl("wait proxyrollout/to-nftables --for condition=Ready --timeout 300s").success();
    repo.reaches("Complete", ["nftables", "nftables"]);

    cluster.kubectl("proxyshift finalize --yes").exits(1).says("finalize --print");
    repo.rollout["spec"]["target"]["finalize"] = json!(true);
    repo.set("paused", json!(true));
    repo.commit(&repo.printed("finalize"), "");
    cluster.kubectl("proxyshift finalize --print").exits(1).says("not been handed back yet: n1, n2");
    repo.set("paused", json!(false));
    repo.reaches("Complete", ["nftables", "nftables"]);
    let pods = proxy_pods(&cluster);
    repo.commit(&repo.printed("finalize"), "*-kube-proxy-nftables.json");
    cluster.kubectl("-n kube-system rollout status daemonset/kube-proxy --timeout 60s").success();
    let mut set = cluster.get("-n kube-system daemonset kube-proxy");
    assert_eq!((proxy_pods(&cluster), &set["spec"]), (pods.clone(), &stock[1]["spec"]));
    cluster.kubectl("proxyshift status").success().says("2 on nftables");

    // A new configuration, for the canary alone.
    repo.rollout["spec"]["approved"] = json!([]);
    repo.set("target", json!({"restart": "verbose"}));
    repo.reaches("NotPrepared", ["nftables", "nftables"]);
    set = stock[1].clone();
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    set["spec"]["template"]["spec"]["containers"][0]["args"] = json!(["--v=2"]);
    repo.commit(&[set], "");
    repo.reaches("AwaitingApproval", ["nftables", "nftables"]);
    let is_verbose = |node| cluster.node(node).try_sh("pgrep -f '^[^ ]*/kube-proxy .*--v=2'").code == 0;
    assert_eq!(Cluster::NODES.map(is_verbose), [true, false]);

    assert_lost_nothing(traffic, 16);
    cluster.kubectl("proxyshift history n1").success().says("proxyshift for ProxyRollout to-nftables");

    for kind in ["fargate", "hybrid"] {
        let labels = json!({"kubernetes.io/os": "linux", "eks.amazonaws.com/compute-type": kind});
        cluster.apply(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": kind, "labels": labels}})
                .to_string(),
        );
    }
    let wanted = |set| cluster.get(set)["status"]["desiredNumberScheduled"].take();
    eventually("the DaemonSet controller has seen both", || {
        wanted("-n kube-system daemonset kube-proxy") == 4
    });
    eventually("only one of them is to get an agent", || wanted("-n proxyshift daemonset proxyshift") == 3);
}

#[track_caller]
fn assert_lost_nothing(traffic: [RunningTraffic; 2], lasting: u32) {
    for report in traffic.map(RunningTraffic::stop) {
        println!("{report:?}");
        assert!(report.new > 0 && report.established == lasting, "{report:?}");
        assert!(report.new_failed == 0 && report.broken == 0, "{report:?}");
    }
}

#[test]
#[ignore = "needs root: cargo lab test --long"]
fn long_commits_alone_take_a_cluster_out_of_ipvs_and_lose_nothing() {
    let cluster = Cluster::in_ipvs_mode();
    // As much as emulated nodes can bear.
    let light = Traffic {
        new_per_second: 2,
        busy: 2,
        idle: 2,
        deadline: Duration::from_secs(15),
        ..Traffic::probe()
    };
    let traffic = cluster.workload().clients.map(|client| client.traffic(light));
    let (mut repo, _) = Repository::adopt(&cluster);
    repo.commit(&repo.printed("prepare"), "");
    repo.set("paused", json!(false));
    repo.reaches("AwaitingApproval", ["nftables", "ipvs"]);
    repo.set("rollBack", json!(true));
    repo.reaches("Complete", ["ipvs", "ipvs"]);
    repo.rollout["spec"]["approved"] = json!(["canary"]);
    repo.set("rollBack", json!(false));
    repo.reaches("Complete", ["nftables", "nftables"]);
    for node in Cluster::NODES {
        let left = cluster.node(node).sh("cat /proc/net/ip_vs; ip -o link; ipset list -n; nft list tables");
        assert!(
            ["Masq", "kube-ipvs0", "KUBE-", "proxyshift"].iter().all(|trace| !left.contains(trace)),
            "{left}"
        );
    }
    assert_lost_nothing(traffic, 4);
}
