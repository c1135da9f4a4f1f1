//! Checks, a canary with its soak, and widening batches. What is left to do is read from the Nodes.

use std::time::Duration;

use anyhow::ensure;
use proxyshift_model::{Mode, Verdict, counted};
use proxyshift_rollout::{Batch, Concurrency, Goal, Limits, Node, Plan, Spec, Stage, Switch, some_of};
use proxyshift_terminal::{Exit, Format, GOOD, HEADING, PLAIN, Page, WARN};
use serde_json::json;

use crate::{
    connection::Connection,
    consent::Consent,
    findings::{Detail, Findings},
    fleet::Fleet,
    fleet::Requests,
    fleet::Selection,
    moving::{Drain, Mover, Procedure, foresee_switch, refuse_beside_controller, slots},
};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,

    #[command(flatten)]
    selection: Selection,

    /// How many nodes move first
    #[arg(long, value_name = "N", default_value_t = 1)]
    canary: usize,

    /// How long the canary's signals are watched. Its agent goes back on a breach
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = proxyshift_model::period)]
    soak: Duration,

    /// The same for later batches [default: the agents' own --soak]
    #[arg(long, value_name = "DURATION", value_parser = proxyshift_model::period)]
    batch_soak: Option<Duration>,

    /// The largest batch. The chart's slots say how many of its nodes move at once
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
    max_batch: u16,

    /// Which nodes get echo pods, so that real traffic judges their move
    #[arg(long, value_enum, value_name = "NODES", default_value = "canary", ignore_case = true)]
    probes: Probed,

    /// proxyshift's image, for the echo pods [default: the agents']
    #[arg(long)]
    image: Option<String>,

    /// Treat a DaemonSet that is not split as a managed add-on: arm every node, and wait for your change
    #[arg(long, conflicts_with = "drain")]
    arm_all: bool,

    #[command(flatten)]
    drain: Drain,

    #[command(flatten)]
    consent: Consent,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Probed {
    None,
    Canary,
    All,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let (api, to) = (connection.open().await?, args.to);
    let fleet = Fleet::list(&api, &args.selection.selector).await?;
    ensure!(!fleet.nodes.is_empty(), "no Linux node is selected");
    let plan = Plan::of(&fleet.nodes, to)?;
    let (Plan { left, arrived, waiting, .. }, running) = (&plan, plan.under_way.clone());
    let not_ready = some_of(plan.not_ready.iter().copied().map(Node::name));
    ensure!(
        !left.is_empty() || not_ready.is_empty(),
        "only nodes that are not Ready are left to move: {not_ready}"
    );
    if left.is_empty() {
        if !args.consent.dry_run {
            crate::moving::uncordon(&api, arrived.iter().copied()).await?;
        }
        let message = format!("Nothing is left to move: {} in {to} mode.", counted(arrived.len(), "node"));
        format.print(
            || json!({ "to": to, "batches": [], "nodes": {}, "message": message }),
            |page| page.line(GOOD, &message),
        );
        return Ok(Exit::Done);
    }
    refuse_beside_controller(&api).await?;
    let switch = foresee_switch(&api, left, to, args.arm_all).await?;
    ensure!(
        !(args.drain.drain && matches!(switch, Switch::ArmAll(_))),
        "all nodes move at once here, so --drain cannot be used"
    );

    let names = Vec::from_iter(waiting.iter().map(|node| node.name().to_owned()));
    let pool_label = args.selection.pool_label.as_deref();
    let batches = match switch {
        Switch::ArmAll(_) => vec![Batch { is_canary: false, nodes: names.clone() }],
        _ => plan.batches(Limits { canary: args.canary, largest: args.max_batch.into(), pool_label }),
    };
    let slots = slots(&api).await?;

    let mut page = Page::default();
    page.line(
        HEADING,
        format!("{} to move to {to} mode, by the {} switch.", counted(left.len(), "node"), switch.name()),
    );
    describe(&mut page, args, &batches, &running);
    if !not_ready.is_empty() {
        page.line(WARN, format!("Not Ready, and so passed over until they are: {not_ready}"));
    }
    let mut data = json!({ "to": to, "switch": switch.name(), "batches": batches });
    if args.consent.dry_run {
        let is_blocked = |node: &&Node| to == Mode::Nftables && node.verdict() != Some(Verdict::Ready);
        let blocked = Vec::from_iter(waiting.iter().copied().filter(is_blocked));
        let findings = Findings::last_seen(&blocked);
        findings.describe(&mut page, Detail::Blocking);
        let names = Vec::from_iter(blocked.into_iter().map(Node::name));
        if !names.is_empty() {
            page.line(
                WARN,
                format!(
                    "Not ready at their agents' last look: {}. `kubectl proxyshift check` gives the fixes.",
                    some_of(&names)
                ),
            );
        }
        format.show(page);
        (data["blocked"], data["findings"]) = (json!(names), findings.json());
        format.print(|| data, |page| page.line(GOOD, "Nothing was changed."));
        return Ok(if names.is_empty() { Exit::Done } else { Exit::NotDone });
    }
    format.show(page);
    args.consent.ask(connection, "Every node is checked first. Go ahead?")?;

    let mut mover =
        Mover::new(Requests::new(&api, fleet, format).await, connection, format, to, args.image.as_deref());
    let (goal, mut findings) = (Goal::Move(to), Findings::default());
    mover.requests.expected = names.len() + running.len();
    let work = async {
        if let Switch::ArmAll(manager) = switch {
            check(&mut mover.requests, &names, to, format, &mut findings).await?;
            mover.adopt(&running).await;
            return mover.arm_all(&names, &goal.request(), manager).await;
        }
        mover.adopt(&running).await;
        mover.see_out().await?;
        check(&mut mover.requests, &names, to, format, &mut findings).await?;
        let procedure = Procedure {
            goal,
            spec: spec(args, &batches),
            has_probes: &|stage| {
                args.probes == Probed::All || (stage.is_canary && args.probes == Probed::Canary)
            },
            drain: Some(&args.drain).filter(|drain| drain.drain),
            slots,
            announces: true,
        };
        mover.run(procedure).await
    };
    let result = work.await;
    data["findings"] = findings.json();
    let next = if switch == Switch::Label { "Once every node has moved, run finalize." } else { "" };
    Ok(mover.conclude(result, data, next))
}

/// Every node's preflight, before any of them moves.
async fn check(
    requests: &mut Requests,
    nodes: &[String],
    to: Mode,
    format: Format,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    *findings = Findings::fresh(requests, nodes, to, format).await?;
    let mut page = Page::default();
    findings.describe(&mut page, Detail::Blocking);
    format.show(page);
    let blocked = some_of(findings.not_ready());
    ensure!(blocked.is_empty(), "these nodes are not ready: {blocked}. Fix their findings, or waive them");
    Ok(())
}

/// A stage for each batch, and a last one for the nodes that join or come back meanwhile.
fn spec(args: &Args, batches: &[Batch]) -> Spec {
    let later = Stage {
        name: "Late".into(),
        concurrency: Concurrency::Percent(100),
        soak: args.batch_soak,
        ..Stage::default()
    };
    let stages = batches.iter().enumerate().map(|(n, batch)| Stage {
        name: title(n, batch),
        nodes: Some(batch.nodes.clone()),
        soak: if batch.is_canary { Some(args.soak) } else { args.batch_soak },
        is_canary: batch.is_canary,
        ..later.clone()
    });
    Spec { stages: stages.chain([later.clone()]).collect(), ..Spec::default() }
}

fn title(n: usize, batch: &Batch) -> String {
    if batch.is_canary { "Canary".to_owned() } else { format!("Batch {}", n + 1) }
}

fn describe(page: &mut Page, args: &Args, batches: &[Batch], running: &[(String, String)]) {
    if !running.is_empty() {
        page.line(PLAIN, format!("  Under way: {}", some_of(running.iter().map(|(node, _)| node))));
    }
    for (n, batch) in batches.iter().enumerate() {
        let soak =
            if batch.is_canary { Some(args.soak) } else { args.batch_soak }.filter(|soak| !soak.is_zero());
        let soak = soak.map(|soak| format!(", then a soak of {}", humantime::format_duration(soak)));
        page.line(
            PLAIN,
            format!("  {}: {}{}", title(n, batch), some_of(&batch.nodes), soak.unwrap_or_default()),
        );
    }
}
