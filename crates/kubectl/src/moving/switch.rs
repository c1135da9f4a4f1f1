//! What the cluster shows of how kube-proxy gets restarted, and what to tell the operator.

use jiff::Timestamp;
use proxyshift_cluster::{Rest, Split};
use proxyshift_model::Mode;
use proxyshift_rollout::{Node, Switch};

use crate::distribution::Distribution;

pub async fn foresee_switch(api: &Rest, nodes: &[&Node], to: Mode, arm_all: bool) -> anyhow::Result<Switch> {
    let sets = proxyshift_fleet::daemon_sets(&Split::read(api).await?, to);
    Ok(Switch::of(sets, nodes, to, arm_all, Timestamp::now())?)
}

/// What changes the mode of every kube-proxy. Lines that only explain start with `#`.
pub fn provider_command(manager: Option<&str>, to: Mode) -> String {
    let known = manager.and_then(Distribution::named).and_then(|one| one.change_of_mode(to));
    known.unwrap_or(format!(
        "# Set kube-proxy's mode to {to} where its DaemonSet comes from, and have its pods restarted."
    ))
}
