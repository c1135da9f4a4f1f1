//! `audit` names the distribution, and its recipe does what it says.

use proxyshift_lab::{Lab, NODE_NAME};
use serde_json::json;

use crate::agent_support::plugin;

/// It knows one unit, as the install script of k3s writes it.
const SYSTEMCTL: &str = r#"#!/bin/sh
case $1 in
    is-enabled) [ "$3" = k3s-agent ] ;;
    show) printf '%s\n\n' "$HOME/k3s-agent.service" ;;
    *) echo "$*" ;;
esac"#;
const UNIT: &str =
    "ExecStart=/usr/local/bin/k3s \\\n    agent \\\n\t'--kube-proxy-arg' \\\n\t'proxy-mode=ipvs' \\\n";

#[test]
#[ignore = "needs root: cargo lab test"]
fn audit_names_the_distribution_and_gives_its_recipe() {
    let lab = Lab::new();
    let found = || plugin(&lab, "audit -o json").success().json()["contexts"][0]["distribution"].take();
    assert!(found().is_null());

    let node = format!("/api/v1/nodes/{NODE_NAME}");
    lab.api.patch(
        &format!("{node}/status"),
        json!({"status": {"nodeInfo": {"kubeletVersion": "v1.34.3+k3s1"}}}),
    );
    lab.api.annotate("k3s.io/node-args", r#"["agent","--kube-proxy-arg","proxy-mode=ipvs"]"#);
    plugin(&lab, "audit").success().says("(k3s v1.34").says("To move this k3s cluster");
    lab.write("recipe", found()["recipe"].as_str().unwrap().split("\nhelm").next().unwrap());
    lab.write("k3s-agent.service", UNIT);
    lab.write("stubs/systemctl", SYSTEMCTL);
    lab.write("stubs/nsenter", "#!/bin/sh\nshift 4; exec \"$@\"");
    let done = lab.sh(r#"sh recipe; chmod +x stubs/*; export PATH="$PWD/stubs:$PATH" PROXYSHIFT_MODE=nftables
        unshare --mount sh -ec 'mount -t tmpfs etc /etc; sh -c "$(cat restart.sh)"; cat /etc/rancher/k3s/config.yaml.d/*'
        cat k3s-agent.service"#);
    let expected = format!(
        "daemon-reload\nrestart k3s-agent\nkube-proxy-arg+: [proxy-mode=nftables]\n{}",
        UNIT.replace("ipvs", "nftables")
    );
    assert_eq!(done, expected);

    lab.api.patch(&format!("{node}/status"), json!({"status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}}));
    lab.api.patch(&node, json!({"metadata": {"labels": {"microk8s.io/cluster": "true"}}}));
    lab.write("recipe", found()["recipe"].as_str().unwrap().split("\nhelm").next().unwrap());
    lab.write("stubs/snap", "#!/bin/sh");
    let modes = lab.sh(r#"sh recipe; chmod +x stubs/*; export PATH="$PWD/stubs:$PATH"
        unshare --mount sh -ec 'mount -t tmpfs var /var; mkdir -p /var/snap/microk8s/current/args
            file=/var/snap/microk8s/current/args/kube-proxy; echo --v=2 >$file
            for mode in nftables ipvs; do PROXYSHIFT_MODE=$mode sh restart.sh; cat $file; done'"#);
    assert_eq!(modes, "--proxy-mode=nftables\n--v=2\n--proxy-mode=ipvs\n--v=2\n");

    let maps = "/api/v1/namespaces/kube-system/configmaps";
    let data = json!({"ClusterConfiguration": "certificatesDir: /etc/kubernetes/ssl\n"});
    lab.api.post(maps, json!({"metadata": {"name": "kubeadm-config"}, "data": data}));
    plugin(&lab, "audit").success().says("(kubespray v1.34").says("kube_proxy_mode: nftables");

    let labels = json!({"k8s-app": "kube-proxy"});
    let pod = json!({
        "containers": [{"name": "kube-proxy", "image": "kube-proxy:v1.34.3", "command": ["kube-proxy", "--proxy-mode=iptables"]}],
        "volumes": [{"name": "kubeconfig", "configMap": {"name": "kubeconfig-in-cluster"}}],
    });
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    lab.api.post(
        "/apis/apps/v1/namespaces/kube-system/daemonsets",
        json!({"metadata": {"name": "kube-proxy"}, "spec": spec}),
    );
    plugin(&lab, "prepare --yes").success().says("belongs to Talos");
    plugin(&lab, "audit").success().says("upgrade-k8s --to");
}
