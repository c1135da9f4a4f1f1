//! Ends a split: the stock DaemonSet runs every node again. Each step can be repeated.

mod commits;
mod restart;
mod settings;

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use proxyshift_cluster::{ProxyDaemonSet, Rest, Split};
use proxyshift_model::{Action, Mode, Verdict, keys::KUBE_PROXY_LABEL};
use proxyshift_rollout::{Node, some_of};
use proxyshift_terminal::{Exit, Format, GOOD, PLAIN, Page, WARN};
use serde_json::{Value, json};

use crate::{
    configuration::{diff, show_diff},
    connection::Connection,
    consent::Consent,
    distribution::Distribution,
    fleet::Fleet,
    fleet::Requests,
    fleet::patch_nodes,
    gitops,
    objects::{await_that, config_map, daemon_set, name_of, update},
};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// How many kube-proxies are restarted at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,

    /// How long each may take to start and sync
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = proxyshift_model::period)]
    timeout: Duration,

    /// Print the manifests of the next commit, and change nothing
    #[arg(long)]
    print: bool,

    #[command(flatten)]
    consent: Consent,
}

/// The second ConfigMap, which is the first part of a split to come and the last to go.
pub async fn second_config_map(api: &Rest) -> anyhow::Result<Option<Value>> {
    for mode in Mode::ALL {
        if let Some(map) = api
            .get("read the second ConfigMap", &config_map(&Split::second_name(mode)))
            .await?
            .filter(Split::is_ours)
        {
            return Ok(Some(map));
        }
    }
    Ok(None)
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let (split, map) = (Split::read(&api).await?, second_config_map(&api).await?);
    if split.second.is_none() && map.is_none() && !split.stock.as_ref().is_some_and(ProxyDaemonSet::is_split)
    {
        ensure!(!args.print, "the cluster is not split, so there is nothing to print");
        let message = "The cluster is not split, so there is nothing to finalize.";
        format.print(|| json!({ "applied": false, "message": message }), |page| page.line(GOOD, message));
        return Ok(Exit::Done);
    }
    let stock =
        split.stock.as_ref().context("DaemonSet kube-proxy is gone: have your installer make it again")?;
    let fleet = Fleet::list(&api, "").await?;
    if !args.print {
        gitops::refuse_if_owned(stock, "finalize")?;
    } else if split.finalizing().is_some() {
        return commits::second(&api, stock, map.as_ref(), &fleet, format).await.map(|()| Exit::Done);
    }
    let mode = common_mode(&split, &fleet)?;
    let config = settings::config(&split, stock, mode)?;
    let mut notes = config.as_ref().map(|config| config.notes.clone()).unwrap_or_default();
    let images = restart::other_images(&api, stock).await?.into_iter();
    notes.extend(
        images.map(|image| format!("Pods that run image {image} are restarted with {}.", stock.image())),
    );

    let mut page = Page::default();
    if let Some(config) = &config {
        page.line(PLAIN, "Change ConfigMap kube-proxy:");
        show_diff(&mut page, &diff(stock.config_file().map_or("", |(_, text)| text), &config.text));
    }
    notes.iter().for_each(|note| page.line(WARN, note));
    if args.print {
        commits::first(stock, config, mode, page, format);
        return Ok(Exit::Done);
    }
    page.line(PLAIN, "Give every node back to DaemonSet kube-proxy, as it was before the split.");
    page.line(
        PLAIN,
        format!(
            "Restart the pods that the split has made, {} at a time, in {mode} mode, each behind a standby.",
            args.parallel
        ),
    );
    let bare = some_of(fleet.nodes.values().filter(|node| !restart::is_guarded(node)).map(Node::name));
    if !bare.is_empty() {
        page.line(WARN, format!("No agent can arm these nodes, so only their rules stay in place: {bare}."));
    }
    page.line(PLAIN, format!("Remove the second DaemonSet, its ConfigMap and the label {KUBE_PROXY_LABEL}."));
    format.show(page);
    if args.consent.dry_run {
        format.print(
            || json!({ "mode": mode, "notes": notes, "applied": false }),
            |page| page.line(GOOD, "Nothing was changed."),
        );
        return Ok(Exit::Done);
    }
    args.consent.ask(connection, "Go ahead?")?;

    // A node may have joined while the question was open.
    let fleet = Fleet::list(&api, "").await?;
    ensure!(common_mode(&split, &fleet)? == mode, "the nodes have changed mode meanwhile");
    if let Some(settings::Config { key, text, .. }) = config {
        api.patch(
            "update kube-proxy's ConfigMap",
            &config_map(Split::STOCK),
            &json!({ "data": { key: text } }),
        )
        .await?;
    }
    // The stock DaemonSet's new pods stay Pending beside the second's, until it adopts those.
    let own = daemon_set(Split::STOCK);
    let restore = |object| settings::taking_every_node(&ProxyDaemonSet { object, config_map: None });
    let restored = ProxyDaemonSet { object: update(&api, &own, restore).await?, config_map: None };
    if let Some((_, second)) = &split.second {
        let path = daemon_set(second.name());
        api.delete("delete the second DaemonSet", &path, "Orphan").await?;
        let is_gone = async || Ok(api.get("read the second DaemonSet", &path).await?.is_none().then_some(()));
        await_that("the second DaemonSet to let go of its pods", args.timeout, is_gone).await?;
    }
    let mut requests = Requests::new(&api, fleet, format).await;
    requests.restarts = true;
    restart::outdated_pods(&mut requests, &restored, args.parallel.into(), args.timeout, format).await?;

    update(&api, &own, |set| settings::as_before(set, map.as_ref())).await?;
    let labelled = Vec::from_iter(Fleet::list(&api, KUBE_PROXY_LABEL).await?.nodes.into_keys());
    patch_nodes(&api, &labelled, &json!({ "metadata": { "labels": { KUBE_PROXY_LABEL: null } } })).await?;
    if let Some(map) = &map {
        api.delete("delete the second ConfigMap", &config_map(name_of(map)), "Background").await?;
    }
    let to_keep = Distribution::find(&api, None, [].into_iter()).await.and_then(|one| one.to_keep(mode));
    format.print(
        || json!({ "mode": mode, "notes": notes, "applied": true, "to_keep": to_keep }),
        |page| {
            page.line(GOOD, format!("One DaemonSet runs kube-proxy in {mode} mode."));
            page.line(PLAIN, format!("Pools need no longer give their nodes the label {KUBE_PROXY_LABEL}."));
            to_keep.iter().flat_map(|text| text.lines()).for_each(|line| page.line(WARN, line));
        },
    );
    Ok(Exit::Done)
}

/// The one mode that every node runs in, and would start in.
fn common_mode(split: &Split, fleet: &Fleet) -> anyhow::Result<Mode> {
    let those =
        |is: &dyn Fn(&Node) -> bool| some_of(fleet.nodes.values().filter(|node| is(node)).map(Node::name));
    // A restart may be that of an earlier run.
    let busy = those(&|node| {
        node.is_changing() && node.running().is_some_and(|request| request.action != Action::Restart)
    });
    ensure!(busy.is_empty(), "these nodes are in the middle of a change: {busy}");
    let wrong = those(&|node| {
        node.record().kube_proxies.is_some_and(|count| count != 1)
            && node.verdict() != Some(Verdict::NotApplicable)
    });
    ensure!(wrong.is_empty(), "these nodes run no kube-proxy, or two: {wrong}");
    let declared = |node: &Node| split.serving(node.label(KUBE_PROXY_LABEL)).and_then(|set| set.mode().ok());
    let mode = match &split.second {
        Some((mode, _)) if !those(&|node| node.label(KUBE_PROXY_LABEL) == Some(mode.as_str())).is_empty() => {
            *mode
        }
        _ => split
            .stock
            .as_ref()
            .and_then(|stock| stock.mode().ok())
            .context("kube-proxy's own ConfigMap cannot be read")?,
    };
    match those(&|node| declared(node) != Some(mode) || node.mode().is_some_and(|running| running != mode)) {
        late if late.is_empty() => Ok(mode),
        late => bail!(
            "these nodes are not in {mode} mode, and would change with no handover: {late}. Run rollout --to {mode}; \
             a node that runs no kube-proxy only needs the label {KUBE_PROXY_LABEL}={mode}"
        ),
    }
}
