//! The two commits that end a split. Between them a ProxyRollout hands each node back.

use anyhow::ensure;
use proxyshift_cluster::{ProxyDaemonSet, Rest, Split};
use proxyshift_model::{Mode, keys::KUBE_PROXY_LABEL};
use proxyshift_rollout::{Node, some_of};
use proxyshift_terminal::{Format, PLAIN, Page};
use serde_json::{Value, json};

use super::{
    restart,
    settings::{Config, as_before, taking_every_node},
};
use crate::{fleet::Fleet, gitops};

/// The stock DaemonSet takes every node again. Its pods wait beside the second's, and none is restarted.
pub fn first(stock: &ProxyDaemonSet, config: Option<Config>, mode: Mode, mut page: Page, format: Format) {
    let mut set = taking_every_node(stock);
    set["metadata"]["annotations"][Split::FINALIZING] = json!(mode);
    let mut map = stock.config_map.clone();
    if let Some((map, Config { key, text, .. })) = map.as_mut().zip(config) {
        map["data"][key] = json!(text);
    }
    gitops::print(format, map.into_iter().chain([set]));
    page.line(
        PLAIN,
        "Commit these in place of the stock objects. Keep the second DaemonSet and its ConfigMap.",
    );
    page.line(PLAIN, format!("Give the ProxyRollout `target: {{mode: {mode}, finalize: true}}`."));
    page.line(PLAIN, "Once it is Complete, run this command again.");
    page.show_aside();
}

/// The old update strategy comes back, and finds no pod to restart.
pub async fn second(
    api: &Rest,
    stock: &ProxyDaemonSet,
    second_map: Option<&Value>,
    fleet: &Fleet,
    format: Format,
) -> anyhow::Result<()> {
    let outdated =
        restart::outdated(api, stock, &restart::current_revision(api, stock).await?.unwrap_or_default())
            .await?;
    let is_left = |node: &&Node| {
        node.label(KUBE_PROXY_LABEL).is_some()
            || node.is_changing()
            || outdated.iter().any(|(name, _)| name == node.name())
    };
    let left = some_of(fleet.nodes.values().filter(is_left).map(Node::name));
    ensure!(
        left.is_empty(),
        "these nodes have not been handed back yet: {left}. Wait for the ProxyRollout with `finalize: true`, whose stages must select every node"
    );
    let set = as_before(stock.object.clone(), second_map);
    gitops::print(format, stock.config_map.clone().into_iter().chain([set]));
    let mut page = Page::default();
    page.line(
        PLAIN,
        "Commit these in place of the stock objects, and delete the second DaemonSet and its ConfigMap.",
    );
    page.line(PLAIN, format!("First have your pools stop giving nodes the label {KUBE_PROXY_LABEL}."));
    page.show_aside();
    Ok(())
}
