//! Leads nodes back to the mode that they had before their last move.

use anyhow::ensure;
use proxyshift_model::{Action, Mode, counted};
use proxyshift_rollout::{Concurrency, Goal, Node, Spec, Stage, Switch, going_back, some_of};
use proxyshift_terminal::{Exit, Format, GOOD, HEADING, WARN};
use serde_json::json;

use crate::{
    connection::Connection,
    consent::Consent,
    fleet::Fleet,
    fleet::Requests,
    fleet::Selection,
    moving::{Mover, Procedure, foresee_switch, refuse_beside_controller, slots},
};

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// How many nodes go back at once, if there are as many slots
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
    let mut requests = Requests::new(&api, Fleet::list(&api, &args.selection.selector).await?, format).await;
    ensure!(!requests.fleet.nodes.is_empty(), "no Linux node is selected");
    refuse_beside_controller(&api).await?;
    let moving = requests
        .fleet
        .nodes
        .values()
        .filter(|node| node.running().is_some_and(|request| request.action == Action::Migrate));
    let moving = Vec::from_iter(moving.map(|node| node.name().to_owned()));
    if !moving.is_empty() {
        format.say(HEADING, format!("Moving now, and aborted first: {}", some_of(&moving)));
        if !args.consent.dry_run {
            args.consent.ask(connection, "Abort them?")?;
            requests.tells = true;
            // One that was too late, or only ended a soak, is found below.
            requests.ask_all(&moving, "abort").await?;
            let stuck =
                some_of(requests.fleet.nodes.values().filter(|node| node.is_changing()).map(Node::name));
            ensure!(
                stuck.is_empty(),
                "these nodes are still in their handovers, and their agents do not answer: {stuck}"
            );
        }
    }

    let nodes = || requests.fleet.nodes.values();
    let going_back = going_back(&requests.fleet.nodes)?;
    let never_moved = some_of(
        nodes()
            .filter(|node| node.record().moved.is_none() && node.mode() == Some(Mode::Nftables))
            .map(Node::name),
    );
    if !never_moved.is_empty() {
        format.say(WARN, format!("No handover brought these nodes to nftables mode, so they need rollout --to MODE: {never_moved}"));
    }
    let Some((chosen, to)) = going_back else {
        let message = "No selected node has a move to undo.";
        format.print(|| json!({ "nodes": {}, "message": message }), |page| page.line(GOOD, message));
        return Ok(Exit::Done);
    };
    let switch = foresee_switch(&api, &chosen, to, args.arm_all).await?;
    let names = Vec::from_iter(chosen.iter().map(|node| node.name().to_owned()));
    let count = counted(names.len(), "node");
    format.say(
        HEADING,
        format!("{count} to go back to {to} mode, by the {} switch: {}", switch.name(), some_of(&names)),
    );
    let data = json!({ "to": to, "switch": switch.name(), "planned": names });
    if args.consent.dry_run {
        format.print(|| data, |page| page.line(GOOD, "Nothing was changed."));
        return Ok(Exit::Done);
    }
    args.consent.ask(connection, "Go ahead?")?;

    let mut mover = Mover::new(requests, connection, format, to, None);
    mover.requests.expected = names.len();
    let goal = Goal::Back(None);
    let result = if let Switch::ArmAll(manager) = switch {
        mover.arm_all(&names, &goal.request(), manager).await
    } else {
        let concurrency = Concurrency::Nodes(args.parallel.into());
        let stages = vec![Stage { nodes: Some(names), concurrency, ..Stage::default() }];
        let (spec, slots) = (Spec { stages, ..Spec::default() }, slots(&api).await?);
        mover
            .run(Procedure { goal, spec, has_probes: &|_| false, drain: None, slots, announces: false })
            .await
    };
    Ok(mover.conclude(result, data, ""))
}
