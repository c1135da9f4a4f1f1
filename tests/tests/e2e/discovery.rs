//! Finding kube-proxy, however it runs.

use std::fs;

use proxyshift_lab::{Backend, Host, Lab, Proxy, Sandbox, Signal, eventually};
use serde_json::{Value, json};

/// A size for the conntrack table would apply to the whole machine.
const FLAGS: &str = "--kubeconfig=kube-proxy.kubeconfig --hostname-override=node1 --conntrack-max-per-core=0 --oom-score-adj=0";

fn inspect(host: &Host) -> Value {
    host.proxyshift("inspect -o json").json()
}

fn modes(report: &Value) -> Value {
    json!([report["mode"]["configured"], report["mode"]["running"]])
}

fn synced(host: &Host) -> Value {
    eventually("a synced kube-proxy is found", || {
        Some(inspect(host)).filter(|report| report["kube_proxy"]["sync"]["ipv4"].is_string())
    })
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_process_is_told_from_its_edited_file() {
    let lab = Lab::new();
    assert_eq!(modes(&inspect(&lab)), json!([null, null]));
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    let report = synced(&lab);
    let proxy = &report["kube_proxy"];
    assert_eq!(modes(&report), json!(["iptables", "iptables"]));
    assert_eq!(
        (&proxy["process"]["pid"], &proxy["process"]["form"]),
        (&json!(lab.proxy_pid()), &json!("process"))
    );
    assert_eq!((&proxy["iptables_backend"], &proxy["problems"]), (&json!("legacy"), &json!([])));
    assert_eq!(inspect(&lab.client)["mode"]["running"], Value::Null, "it is in another network namespace");
    lab.proxyshift("inspect --kube-proxy-url http://192.168.50.1:10249").says("not an address of this node");
    let proxied = lab.env("http_proxy", "http://127.0.0.1:1").env("ALL_PROXY", "http://127.0.0.1:1");
    assert_eq!(inspect(&proxied)["kube_proxy"]["sync"]["gauge"], "per_family");

    // Hung, its untouched file still proves the mode. Paused, it also cannot exit when the file changes.
    lab.sh(&format!("kill -STOP {}", lab.proxy_pid().unwrap()));
    let report = inspect(&lab);
    assert_eq!(modes(&report), json!(["iptables", "iptables"]));
    assert_eq!(report["kube_proxy"]["sync"]["gauge"], "unknown");
    lab.sh("sed -i 's/^mode:.*/mode: nftables/' kube-proxy.yaml");
    assert_eq!(inspect(&lab)["mode"]["running"], Value::Null);
    lab.proxyshift("inspect").says("do not prove a kube-proxy mode");

    lab.start_proxy(Proxy::mode("").release("1.31.4"));
    let report = inspect(&lab);
    let proxy = &report["kube_proxy"];
    assert_eq!(modes(&report), json!(["iptables", "iptables"]));
    assert_eq!((&proxy["release"], &proxy["configured"]["defaulted"]), (&json!("1.31.4"), &json!(true)));
    assert!(proxy["sync"]["gauge"] == "shared" && proxy["sync"]["last"].is_string(), "{proxy}");
    assert_eq!((&proxy["iptables_backend"], &proxy["problems"]), (&json!("nft"), &json!([])));

    let second = lab.spawn(&format!("exec kube-proxy {FLAGS}"));
    let names_both = |text: String| {
        [lab.proxy_pid().unwrap(), second.pid()].iter().all(|pid| text.contains(&format!("(pid {pid})")))
    };
    eventually("both are named", || names_both(inspect(&lab).to_string()));
    assert_eq!(inspect(&lab)["mode"]["running"], Value::Null);
    second.signal(Signal::SIGKILL);
    eventually("one is left", || inspect(&lab)["mode"]["running"] == "iptables");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_pod_s_config_map_is_read_inside_its_own_root() {
    let lab = Lab::new();
    let config = |mode: &str| {
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": mode,
            "clientConnection": {"kubeconfig": "kube-proxy.kubeconfig"}, "hostnameOverride": "node1",
            "conntrack": {"maxPerCore": 0}, "oomScoreAdj": 0, "metricsBindAddress": "0.0.0.0:20249",
        })
    };
    lab.write("old", config("iptables").to_string());
    lab.write("new", format!("\u{feff}{:#}", config("nftables")).replace('\n', "\r\n"));
    lab.write("bad", "kind: KubeProxyConfiguration\nmode: [");
    let pod = lab.env("KUBERNETES_SERVICE_HOST", "10.96.0.1").spawn(
        "mkdir /run/cm; exec unshare --mount sh -ec 'mount -t tmpfs none /run/cm
         for version in old new bad; do mkdir /run/cm/$version; cp $version /run/cm/$version/config.conf; done
         ln -s /run/cm/old /run/cm/..data; ln -s ..data/config.conf /run/cm/config.conf
         exec kube-proxy --proxy-mode=ipvs --config /run/cm/config.conf'",
    );
    let report = synced(&lab);
    assert_eq!(modes(&report), json!(["iptables", "iptables"]));
    assert_eq!(report["kube_proxy"]["process"]["form"], "pod");

    // As the kubelet updates a ConfigMap volume.
    let swap = |version| lab.sh(&format!("ln -sfn /run/cm/{version} /proc/{}/root/run/cm/..data", pod.pid()));
    swap("new");
    assert_eq!(modes(&inspect(&lab)), json!(["nftables", "iptables"]));
    swap("bad");
    let report = inspect(&lab);
    assert_eq!(modes(&report), json!([null, "iptables"]));
    assert!(report["kube_proxy"]["problems"].to_string().contains("/run/cm/config.conf"), "{report}");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_kube_proxy_inside_another_program_is_found_by_its_port() {
    let lab = Lab::new();
    lab.sh("for name in k3s-server other; do ln -s $(command -v kube-proxy) $name; done");
    let config = lab.write("k3s.yaml", "kube-proxy-arg:\n- proxy-mode=nftables\n");
    let k3s = lab
        .env("K3S_CONFIG_FILE", &config)
        .spawn(&format!("exec ./k3s-server {FLAGS} --proxy-mode=nftables"));
    let report = synced(&lab);
    assert_eq!(modes(&report), json!(["nftables", "nftables"]));
    assert_eq!(report["kube_proxy"]["process"]["form"], "embedded");
    fs::write(&config, "kube-proxy-arg: proxy-mode=ipvs\n").unwrap();
    assert_eq!(modes(&inspect(&lab)), json!(["ipvs", "nftables"]));
    k3s.kill();

    // Now its files are older than it is, so the other mode comes from its unit, and is no drift.
    let k3s = lab
        .env("K3S_CONFIG_FILE", &config)
        .spawn(&format!("exec ./k3s-server {FLAGS} --proxy-mode=nftables"));
    assert_eq!(modes(&synced(&lab)), json!(["nftables", "nftables"]));
    k3s.kill();

    let _other = lab.spawn(&format!("exec ./other {FLAGS} --proxy-mode=nftables"));
    let report = synced(&lab);
    assert_eq!((modes(&report), &report["kube_proxy"]["process"]), (json!([null, "nftables"]), &Value::Null));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn an_unprivileged_user_cannot_pose_as_kube_proxy() {
    let node = Sandbox::new();
    node.sh("cp $(command -v proxyshift) /run/server; cp /bin/sleep /run/kube-proxy; chmod 755 /run/server");
    let nobody = "exec setpriv --reuid=65534 --regid=65534 --clear-groups";
    let named = node.spawn(&format!("{nobody} /run/kube-proxy 600"));
    let _server = node.spawn(&format!("{nobody} /run/server agent --standalone --listen 127.0.0.1:10249"));
    eventually("the port answers", || node.http_get("http://127.0.0.1:10249/healthz").is_some());
    assert!(named.is_running());

    let report = node.proxyshift("inspect -o json").success().json();
    assert_eq!(report["mode"]["running"], Value::Null);
    node.proxyshift("inspect --kube-proxy-url http://127.0.0.1:10249").exits(3).says("user 65534, not root");
    node.try_sh("unshare --pid --fork --mount-proc proxyshift inspect").exits(3).says("hostPID");
}
