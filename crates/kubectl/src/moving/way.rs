//! How the nodes' kube-proxy gets restarted. The agents choose; this foresees their choice.

use anyhow::{bail, ensure};
use jiff::Timestamp;
use proxyshift_cluster::{FaultKind, Split};
use proxyshift_model::Mode;

use crate::fleet::{Agent, Node, some_of};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    Label,
    Exec,
    /// Each node is armed in its turn, and the operator restarts its kube-proxy.
    Wait,
    /// One change restarts every kube-proxy. Holds its manager, if it has one.
    ArmAll(Option<&'static str>),
}

impl Way {
    pub fn of(split: &Split, nodes: &[&Node], to: Mode, arm_all: bool) -> anyhow::Result<Way> {
        let now = Timestamp::now();
        let those = |is: &dyn Fn(&Node) -> bool| {
            some_of(nodes.iter().filter(|node| is(node)).map(|node| node.name()))
        };
        let silent = those(&|node| node.agent(now) != Agent::Live);
        ensure!(
            silent.is_empty(),
            "these nodes have no agent, or a stale one: {silent}. Install it there, or leave them out with -l"
        );
        let observing = those(&|node| node.record().observe_only);
        ensure!(
            observing.is_empty(),
            "these nodes' agents only observe: {observing}. Turn the chart's observeOnly off"
        );
        if those(&|node| !node.record().exec).is_empty() {
            return Ok(Way::Exec);
        }
        let (Some(stock), second) = (&split.stock, &split.second) else { return Ok(Way::Wait) };
        let Some((second, _)) = second else {
            let manager = stock.manager();
            ensure!(
                manager.is_some() || arm_all,
                "kube-proxy's DaemonSet is not split: run `kubectl proxyshift prepare --to {to}` first"
            );
            return Ok(Way::ArmAll(manager));
        };
        ensure!(!arm_all, "the cluster is split, so agents would flip their labels: leave --arm-all out");
        if let Some(fault) =
            split.faults().iter().find(|fault| *second == to || fault.kind != FaultKind::Images)
        {
            bail!("the split is not whole: {}. Run `kubectl proxyshift prepare`", fault.detail);
        }
        ensure!(
            split.running(to).is_some(),
            "neither of kube-proxy's DaemonSets runs {to} mode: finalize, then prepare --to {to}"
        );
        Ok(Way::Label)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Way::Label => "label",
            Way::Exec => "exec",
            Way::Wait | Way::ArmAll(_) => "wait",
        }
    }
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
