//! Checks, a canary with its soak, and widening batches. What is left to do is read from the Nodes.

mod batches;
mod checks;

use std::time::Duration;

use anyhow::ensure;
use proxyshift_cluster::{Error, Rest, Split};
use proxyshift_model::{Action, Mode, Phase, Request, SignalVerdict, Verdict, counted};
use proxyshift_terminal::{GOOD, HEADING, PLAIN, Page, WARN};
use serde_json::{Value, json};

use self::batches::{Batch, Candidate, Sizes};
use crate::{
    connection::Connection,
    exit::Exit,
    fleet::{Asking, Fleet, Node, Selection, some_of},
    moving::{Course, Drain, Mover, Way},
    output::{Consent, Format},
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
    let proxied = fleet.nodes.values().filter(|node| node.verdict() != Some(Verdict::NotApplicable));
    let (left, arrived): (Vec<&Node>, Vec<&Node>) = proxied
        .partition(|node| node.mode() != Some(to) || under_way(node, to).is_some() || has_failed(node, to));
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
    let breached = some_of(left.iter().filter(|node| has_breached(node, to)).map(|node| node.name()));
    ensure!(
        breached.is_empty(),
        "these nodes breached a criterion in their soak, and have not gone back: {breached}. Run rollback for them first"
    );
    let way = Way::of(&Split::read(&api).await?, &left, to, args.arm_all)?;
    ensure!(
        !(args.drain.drain && matches!(way, Way::ArmAll(_))),
        "all nodes move at once here, so --drain cannot be used"
    );

    let running =
        Vec::from_iter(left.iter().filter_map(|node| Some((node.name().to_owned(), under_way(node, to)?))));
    let waiting = Vec::from_iter(left.iter().filter(|node| under_way(node, to).is_none()));
    let moved = running.len()
        + arrived.iter().filter(|node| node.record().moved.is_some_and(|last| last.summary.to == to)).count();
    let candidates = Vec::from_iter(waiting.iter().map(|node| Candidate {
        name: node.name(),
        pool: node.pool(args.selection.pool_label.as_deref()),
        is_control_plane: node.is_control_plane(),
        has_failed: has_failed(node, to),
    }));
    let names = Vec::from_iter(candidates.iter().map(|node| node.name.to_owned()));
    let batches = match way {
        Way::ArmAll(_) => vec![Batch { is_canary: false, nodes: names.clone() }],
        _ => batches::plan(&candidates, Sizes { canary: args.canary, largest: args.max_batch.into(), moved }),
    };
    let at_once = slots(&api).await?;

    let mut page = Page::default();
    page.line(
        HEADING,
        format!("{} to move to {to} mode, by the {} switch.", counted(left.len(), "node"), way.name()),
    );
    describe(&mut page, args, &batches, &running);
    let blocked = some_of(
        waiting
            .iter()
            .filter(|node| to == Mode::Nftables && node.verdict() != Some(Verdict::Ready))
            .map(|node| node.name()),
    );
    if args.consent.dry_run && !blocked.is_empty() {
        page.line(WARN, format!("Not ready at their agents' last look: {blocked}"));
    }
    format.show(page);
    let data = json!({ "to": to, "switch": way.name(), "batches": batches });
    if args.consent.dry_run {
        format.print(|| data, |page| page.line(GOOD, "Nothing was changed."));
        return Ok(Exit::Done);
    }
    args.consent.ask("Every node is checked first. Go ahead?")?;

    let mut mover = Mover::new(Asking::new(&api, fleet), connection, format, to, args.image.as_deref());
    let action = format!("migrate:{to}");
    let course = |is_canary| Course {
        action: &action,
        soak: if is_canary { Some(args.soak) } else { args.batch_soak },
        probes: args.probes == Probed::All || (is_canary && args.probes == Probed::Canary),
        drain: Some(&args.drain).filter(|drain| drain.drain),
        at_once,
    };
    let work = async {
        let follow = |mover: &mut Mover<'_>| {
            running.iter().for_each(|(node, request)| mover.asking.follow(node, request))
        };
        if let Way::ArmAll(manager) = way {
            checks::run(&mut mover.asking, &names, to, format).await?;
            follow(&mut mover);
            return mover.arm_all(&names, &action, manager).await;
        }
        follow(&mut mover);
        mover.batch(&[], &course(false)).await?;
        checks::run(&mut mover.asking, &names, to, format).await?;
        for (n, batch) in batches.iter().enumerate() {
            format.say(HEADING, format!("{}: {}", title(n, batch), some_of(&batch.nodes)));
            mover.batch(&batch.nodes, &course(batch.is_canary)).await?;
            let has_answered = |node| mover.asking.answers.contains_key(node);
            ensure!(!batch.is_canary || batch.nodes.iter().any(has_answered), "the canary has gone");
        }
        Ok(())
    };
    let result = work.await;
    let next = if way == Way::Label { "Once every node has moved, run finalize." } else { "" };
    Ok(mover.conclude(result, data, next))
}

/// The request of a move to `to` that an earlier run began.
fn under_way(node: &Node, to: Mode) -> Option<String> {
    let status = node.status().filter(|status| !status.phase.is_final())?;
    let request: Request = status.request.parse().ok()?;
    (request.action == Action::Migrate && request.mode.unwrap_or(Mode::Nftables) == to)
        .then_some(status.request)
}

/// A node that shows `to` may have ended its soak without a verdict, or still have its standby.
fn has_failed(node: &Node, to: Mode) -> bool {
    let last = node.record().moved.filter(|last| last.summary.to == to && last.phase != Phase::Succeeded);
    // A later request to move there has settled it.
    let is_settled = node.mode() == Some(to)
        && node.status().is_some_and(|status| {
            status.phase == Phase::Succeeded
                && status.request.parse().is_ok_and(|asked: Request| asked.action == Action::Migrate)
        });
    last.is_some() && !is_settled
}

/// Asking it again would succeed at once, with no soak.
fn has_breached(node: &Node, to: Mode) -> bool {
    let mut signals = node.record().moved.into_iter().flat_map(|last| last.summary.signals);
    node.mode() == Some(to)
        && has_failed(node, to)
        && signals.any(|signal| signal.verdict == SignalVerdict::Regressed)
}

/// One at a time where the slots cannot be counted.
async fn slots(api: &Rest) -> Result<usize, Error> {
    match api.list::<Value>("list the slots", "/apis/coordination.k8s.io/v1/leases", crate::OWN_OBJECTS).await
    {
        Err(Error::Refused { code: 403, .. }) => Ok(1),
        leases => Ok(leases?.len().max(1)),
    }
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
