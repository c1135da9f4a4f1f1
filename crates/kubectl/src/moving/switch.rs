//! What the cluster shows of how kube-proxy gets restarted, and what to tell the operator.

use jiff::Timestamp;
use proxyshift_cluster::{Rest, Split};
use proxyshift_model::Mode;
use proxyshift_rollout::{Node, Switch};

pub async fn foresee_switch(api: &Rest, nodes: &[&Node], to: Mode, arm_all: bool) -> anyhow::Result<Switch> {
    let sets = proxyshift_fleet::daemon_sets(&Split::read(api).await?, to);
    Ok(Switch::of(sets, nodes, to, arm_all, Timestamp::now())?)
}

/// What changes the mode of every kube-proxy. Lines that only explain start with `#`.
pub fn provider_command(manager: Option<&str>, to: Mode) -> String {
    match manager {
        Some("EKS") => format!(
            "# This replaces the add-on's configuration values: merge in any that it has.\n\
             aws eks update-addon --cluster-name CLUSTER --addon-name kube-proxy --configuration-values '{{\"mode\":\"{to}\"}}'"
        ),
        Some("AKS") => format!(
            "echo '{{\"enabled\":true,\"mode\":\"{}\"}}' > kube-proxy.json\n\
             az aks update --resource-group GROUP --name CLUSTER --kube-proxy-config kube-proxy.json",
            to.as_str().to_uppercase()
        ),
        Some("k0s") => format!(
            "# Set spec.network.kubeProxy.mode to {to} in k0s's configuration, and restart the controllers."
        ),
        Some("Gardener") => format!("# Set spec.kubernetes.kubeProxy.mode in the Shoot to {to} mode."),
        _ => format!(
            "# Set kube-proxy's mode to {to} where its DaemonSet comes from, and have its pods restarted."
        ),
    }
}
