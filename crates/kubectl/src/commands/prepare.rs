//! Gives a mode a DaemonSet of its own, or repairs that split. It restarts nothing.

use anyhow::{Context, bail, ensure};
use proxyshift_cluster::{FaultKind, ProxyDaemonSet, Rest, Split};
use proxyshift_model::{Mode, Release, keys::KUBE_PROXY_LABEL};
use proxyshift_rollout::some_of;
use proxyshift_terminal::{Exit, Format, GOOD, PLAIN, Page, WARN};
use serde_json::{Value, json};

use crate::{
    configuration::{diff, show_diff, translate},
    connection::Connection,
    consent::Consent,
    fleet::Fleet,
    gitops,
    objects::{ORIGINAL_ANNOTATION, STRATEGY_ANNOTATION, config_map, daemon_set, name_of, update},
};

/// Before it, nftables mode needs a feature gate and is alpha.
const FIRST_WITH_NFTABLES: Release = Release::new(1, 31, 0);

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The second DaemonSet's mode [default: that of the present split, else nftables]
    #[arg(long, value_name = "MODE")]
    to: Option<Mode>,

    /// Print the manifests, in the order in which to apply them, and change nothing
    #[arg(long)]
    print: bool,

    #[command(flatten)]
    consent: Consent,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let split = Split::read(&api).await?;
    let to = args.to.or(split.second.as_ref().map(|(mode, _)| *mode)).unwrap_or(Mode::Nftables);
    let done = |message: String| {
        format.print(|| json!({ "changes": [], "message": message }), |page| page.line(GOOD, &message));
        Ok(Exit::Done)
    };
    let Some(stock) = &split.stock else {
        return done("No DaemonSet runs kube-proxy here, so there is nothing to split. `rollout` uses the agents' --exec, or waits for you.".into());
    };
    if let Some(manager) = stock.manager() {
        return done(format!(
            "This kube-proxy belongs to {manager}, and is left alone. `rollout` arms every node, and prints the command that changes the mode."
        ));
    }
    let name = Split::second_name(to);
    let present = api.get("read the second ConfigMap", &config_map(&name)).await?;
    if split.second.is_none() && stock.mode().ok() == Some(to) && present.is_none() {
        return done(format!("kube-proxy's own DaemonSet already names {to} mode."));
    }
    refuse_if_unsafe(&split, stock, to, &Fleet::list(&api, "").await?)?;

    let taken = api.get("read the second DaemonSet", &daemon_set(&name)).await?;
    ensure!(
        present.iter().chain(&taken).all(Split::is_ours),
        "kube-system has a {name} that is not proxyshift's: rename it first"
    );

    // A ConfigMap that exists may hold the operator's fixes, so it stays as it is.
    let translated = translate(stock, to)?;
    let mut new_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": name,
            "namespace": "kube-system",
            "labels": { KUBE_PROXY_LABEL: to },
            "annotations": {
                STRATEGY_ANNOTATION: stock.object["spec"]["updateStrategy"].to_string(),
                ORIGINAL_ANNOTATION: json!({ "schema": 1, "config": translated.text }).to_string(),
            },
        },
        "data": stock.config_map.as_ref().map(|map| &map["data"]),
    });
    new_map["data"][&translated.key] = json!(translated.text);
    let (map, second) = (present.as_ref().unwrap_or(&new_map), stock.second_for(to));
    if args.print {
        gitops::print(format, [map.clone(), second, stock.without(to)]);
        return Ok(Exit::Done);
    }

    let second_change = match &split.second {
        None => Some("Create"),
        Some((_, set)) => (set.object["spec"]["template"] != second["spec"]["template"]
            || !set.is_on_delete())
        .then_some("Update"),
    };
    let changes = Vec::from_iter([
        present.is_none().then(|| format!("Create ConfigMap {name}.")),
        second_change.map(|verb| format!("{verb} DaemonSet {name}, a copy of kube-proxy for the nodes with {KUBE_PROXY_LABEL}={to}.")),
        (stock.without(to) != stock.object).then(|| "Make DaemonSet kube-proxy leave those nodes out, under OnDelete.".to_owned()),
    ].into_iter().flatten());
    if changes.is_empty() {
        return done(format!("The split for {to} mode is whole."));
    }
    gitops::refuse_if_owned(stock, &format!("prepare --to {to}"))?;
    let old = stock.config_file().map_or("", |(_, text)| text);
    let diff = diff(old, map["data"][&translated.key].as_str().unwrap_or_default());
    let mut page = Page::default();
    page.line(PLAIN, format!("The configuration for {to} mode:"));
    show_diff(&mut page, &diff);
    for setting in &translated.dropped {
        page.line(WARN, format!("{to} mode has nothing like {}: {}", setting.path, setting.value));
    }
    page.gap();
    changes.iter().for_each(|change| page.line(PLAIN, change));
    format.show(page);

    if !args.consent.dry_run {
        args.consent.ask(connection, "No pod is restarted. Go ahead?")?;
        // A node may have joined while the question was open.
        refuse_if_unsafe(&split, stock, to, &Fleet::list(&api, "").await?)?;
        apply(&api, &split, to, present.is_none().then_some(&new_map), &second).await?;
    }
    format.print(
        || json!({ "changes": changes, "diff": diff, "applied": !args.consent.dry_run }),
        |page| advise(page, to, args.consent.dry_run),
    );
    Ok(Exit::Done)
}

fn refuse_if_unsafe(split: &Split, stock: &ProxyDaemonSet, to: Mode, fleet: &Fleet) -> anyhow::Result<()> {
    ensure!(split.finalizing().is_none(), "the split is being finalized: end that with `finalize --print`");
    if let Some((other, _)) = split.second.as_ref().filter(|(mode, _)| *mode != to) {
        bail!("the cluster is split for {other} mode: run finalize first");
    }
    if let Some(release) =
        stock.release().filter(|release| to == Mode::Nftables && *release < FIRST_WITH_NFTABLES)
    {
        bail!("kube-proxy {release} is too old for nftables mode: upgrade to 1.31 or later first");
    }
    if let Some(map) = stock.config_map.as_ref().map(name_of).filter(|map| *map != Split::STOCK) {
        bail!(
            "agents may read kube-proxy's ConfigMap only if that is its name, and it is {map}: use rollout --arm-all"
        );
    }
    ensure!(
        stock.mode().ok() != Some(to),
        "kube-proxy's own ConfigMap names {to} mode as well: run finalize, or put its old mode back"
    );
    let second = split.second.iter().filter(|(_, set)| set.config_map.is_some());
    if let (1, Some(fault)) =
        (second.count(), split.faults().iter().find(|fault| fault.kind == FaultKind::Config))
    {
        bail!(
            "{}. Its pods take any change at their next start, with no handover, so that is left to you",
            fault.detail
        );
    }
    let labelled = fleet.nodes.values().filter(|node| node.label(KUBE_PROXY_LABEL) == Some(to.as_str()));
    let early = labelled.filter(|node| split.second.is_none() || node.mode().is_some_and(|mode| mode != to));
    let early = some_of(early.map(|node| node.name()));
    ensure!(
        early.is_empty(),
        "these nodes have {KUBE_PROXY_LABEL}={to} already, and would change mode with no handover: {early}. Remove the label from them first"
    );
    Ok(())
}

/// The second DaemonSet comes before the exclusion, so that a node that joins meanwhile gets one of them.
async fn apply(
    api: &Rest,
    split: &Split,
    to: Mode,
    map: Option<&Value>,
    second: &Value,
) -> anyhow::Result<()> {
    if let Some(map) = map {
        api.create("create the second ConfigMap", ProxyDaemonSet::CONFIG_MAPS, map).await?;
    }
    if split.second.is_none() {
        api.create("create the second DaemonSet", ProxyDaemonSet::PATH, second).await?;
    }
    let copy = |mut object: Value| {
        object["spec"] = second["spec"].clone();
        object
    };
    update(api, &daemon_set(name_of(second)), copy).await?;
    let exclude = |object| ProxyDaemonSet { object, config_map: None }.without(to);
    update(api, &daemon_set(Split::STOCK), exclude).await?;
    let faults = Split::find(api).await?.context("the second DaemonSet has been removed again")?.faults();
    faults.first().map_or(Ok(()), |fault| bail!("something has undone the split: {}", fault.detail))
}

fn advise(page: &mut Page, to: Mode, dry_run: bool) {
    page.gap();
    if dry_run {
        return page.line(GOOD, "Nothing was changed.");
    }
    page.line(GOOD, format!("Prepared. Next: kubectl proxyshift rollout --to {to} -l SELECTOR"));
    for line in [
        format!("New nodes start in {to} mode if their pool gives them the label {KUBE_PROXY_LABEL}={to} (kubelet --node-labels)."),
        "Never change that label on a running node: it would switch with no handover.".to_owned(),
        "Until finalize, `kubectl rollout restart` does nothing to kube-proxy, and `kubectl logs ds/kube-proxy` may pick either's pod.".to_owned(),
        "`kubeadm upgrade` erases the split: run prepare again after it.".to_owned(),
    ] {
        page.line(PLAIN, format!("  {line}"));
    }
}
