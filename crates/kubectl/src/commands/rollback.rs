//! Leads nodes back to the mode that they had before their last move.

use anyhow::{bail, ensure};
use proxyshift_cluster::Split;
use proxyshift_model::{Action, Mode, Phase, Request, counted};
use proxyshift_terminal::{GOOD, HEADING, WARN};
use serde_json::json;

use crate::{
    connection::Connection,
    exit::Exit,
    fleet::{Asking, Fleet, Node, Selection, some_of},
    moving::{Course, Mover, Way},
    output::{Consent, Format},
};

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// How many nodes go back at once. The way back takes no slot
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,

    /// As for rollout
    #[arg(long)]
    arm_all: bool,

    #[command(flatten)]
    consent: Consent,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let mut asking = Asking::new(&api, Fleet::list(&api, &args.selection.selector).await?);
    ensure!(!asking.fleet.nodes.is_empty(), "no Linux node is selected");
    let moving = asking.fleet.nodes.values().filter(|node| is_migrating(node));
    let moving = Vec::from_iter(moving.map(|node| node.name().to_owned()));
    if !moving.is_empty() {
        format.say(HEADING, format!("Moving now, and aborted first: {}", some_of(&moving)));
        if !args.consent.dry_run {
            args.consent.ask("Abort them?")?;
            asking.progress = Some(format);
            // One that was too late, or only ended a soak, is found below.
            asking.ask_all(&moving, "abort").await?;
            let stuck =
                some_of(asking.fleet.nodes.values().filter(|node| node.is_changing()).map(Node::name));
            ensure!(
                stuck.is_empty(),
                "these nodes are still in their handovers, and their agents do not answer: {stuck}"
            );
        }
    }

    let nodes = || asking.fleet.nodes.values();
    let is_stranded = |node: &&Node| {
        !node.is_changing()
            && node.record().tables.is_some()
            && node.status().is_some_and(|status| status.phase == Phase::Failed)
    };
    let stranded =
        some_of(nodes().filter(is_stranded).filter(|node| mode_before(node).is_none()).map(Node::name));
    ensure!(
        stranded.is_empty(),
        "a failed handover's standby still serves on {stranded}: see `status -o wide`"
    );
    let never_moved = some_of(
        nodes()
            .filter(|node| node.record().moved.is_none() && node.mode() == Some(Mode::Nftables))
            .map(Node::name),
    );
    if !never_moved.is_empty() {
        format.say(WARN, format!("No handover brought these nodes to nftables mode, so they need rollout --to MODE: {never_moved}"));
    }
    let (chosen, modes): (Vec<&Node>, Vec<Mode>) =
        nodes().filter_map(|node| Some((node, mode_before(node)?))).unzip();
    let Some(&to) = modes.first() else {
        let message = "No selected node has a move to undo.";
        format.print(|| json!({ "nodes": {}, "message": message }), |page| page.line(GOOD, message));
        return Ok(Exit::Done);
    };
    if let Some(other) = modes.iter().find(|&&mode| mode != to) {
        bail!("some of these nodes came from {to} mode and some from {other} mode: choose with -l");
    }
    let way = Way::of(&Split::read(&api).await?, &chosen, to, args.arm_all)?;
    let names = Vec::from_iter(chosen.iter().map(|node| node.name().to_owned()));
    let count = counted(names.len(), "node");
    format.say(
        HEADING,
        format!("{count} to go back to {to} mode, by the {} switch: {}", way.name(), some_of(&names)),
    );
    let data = json!({ "to": to, "switch": way.name(), "planned": names });
    if args.consent.dry_run {
        format.print(|| data, |page| page.line(GOOD, "Nothing was changed."));
        return Ok(Exit::Done);
    }
    args.consent.ask("Go ahead?")?;

    let mut mover = Mover::new(asking, connection, format, to, None);
    let course =
        Course { action: "rollback", soak: None, probes: false, drain: None, at_once: args.parallel.into() };
    let result = match way {
        Way::ArmAll(manager) => mover.arm_all(&names, course.action, manager).await,
        _ => mover.batch(&names, &course).await,
    };
    Ok(mover.conclude(result, data, ""))
}

fn is_migrating(node: &Node) -> bool {
    node.status()
        .is_some_and(|status| !status.phase.is_final() && action(&status.request) == Some(Action::Migrate))
}

/// `None` if the node has not moved, or is back already.
fn mode_before(node: &Node) -> Option<Mode> {
    let last = node.record().moved?;
    let before = if action(&last.request)? == Action::Rollback { last.summary.to } else { last.summary.from };
    (node.mode() != Some(before)).then_some(before)
}

fn action(request: &str) -> Option<Action> {
    request.parse::<Request>().ok().map(|request| request.action)
}
