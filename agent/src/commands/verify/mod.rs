//! Proves that a node serves its Services: by its rules, and by real traffic.

mod junit;
mod rules;

use std::time::{Duration, Instant};

use proxyshift_conformance::Depth;
use proxyshift_model::{FIXTURES_NAMESPACE, Phase, ProbeResult, ProbeStatus, clipped, counted};
use serde_json::json;

use self::rules::{Verdict, Verification};
use crate::{
    exit::Exit,
    host::Host,
    probing::{Probes, Targets},
    requests::Outcome,
    switching::duration,
    terminal::{BAD, Format, GOOD, PLAIN, Page, WARN},
};

pub const EXAMPLES: &str = "\
With an operator's KUBECONFIG it makes echo pods and Services in the namespace proxyshift-verify, and removes them.

Examples:
  proxyshift verify
  proxyshift verify --keep 2h                 leave the fixtures, for a handover or the agent
  proxyshift verify --target http://10.96.0.50/healthz -o junit";

/// If this process dies, the cluster removes the fixtures after so long.
const SHORT_LIFETIME: Duration = Duration::from_secs(300);
const CATCHING_UP: Duration = Duration::from_secs(90);
const FAILURES_SHOWN: usize = 8;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// proxyshift's image, for the echo pods [default: the agent's]
    #[arg(long)]
    image: Option<String>,

    /// Make new fixtures, and leave them for this long
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    keep: Option<Duration>,

    /// Only remove this node's fixtures
    #[arg(long, conflicts_with_all = ["image", "keep", "urls"])]
    remove_fixtures: bool,

    #[command(flatten)]
    targets: Targets,
}

pub fn run(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let mut probes = Probes::find(host);
    if args.remove_fixtures {
        probes.remove()?;
        format.print(
            || json!({ "removed": true }),
            |page| page.line(GOOD, "This node has no fixtures any more."),
        );
        return Ok(Exit::Done);
    }
    if args.keep.is_some() || probes.usable().is_err() {
        probes.create(args.image.as_deref(), args.keep.unwrap_or(SHORT_LIFETIME));
        if probes.usable().is_ok() {
            await_fixtures(host);
        }
    }
    let mut found = verify(host, &probes, &args.targets, true);
    let wants_traffic = args.keep.is_some() || args.image.is_some() || probes.has_created();
    if let (Verdict::Fine, true, Err(why)) = (&found.verdict, wants_traffic, probes.usable()) {
        (found.verdict, found.message) = (Verdict::Unknown, format!("{}: {why}", found.message));
    }
    if args.keep.is_none() || probes.usable().is_err() {
        found.skipped.extend(
            probes.discard().err().map(|error| format!("the fixtures stay until they expire: {error}")),
        );
    }
    match format {
        Format::Junit => anstream::println!("{}", junit::render(&found)?),
        _ => format.print(|| json!(found), |page| describe(page, &found)),
    }
    Ok(match found.verdict {
        Verdict::Fine => Exit::Done,
        Verdict::Wrong => Exit::NotDone,
        Verdict::Unknown => Exit::CouldNotCheck,
    })
}

/// For the `verify` request. The summary is short, so that it fits the status annotation.
pub fn outcome(host: &Host) -> Outcome {
    let probes = Probes::find(host);
    if probes.usable().is_ok() {
        await_fixtures(host);
    }
    let found = verify(host, &probes, &host.targets, false);
    let reading = proxyshift_handover::signals_so_far(host.finder.observe_with_latency().1, Vec::new());
    let passed = found.probes.iter().filter(|probe| probe.status == ProbeStatus::Pass).map(ProbeResult::name);
    let phase = match found.verdict {
        Verdict::Fine => Phase::Succeeded,
        Verdict::Wrong => Phase::Failed,
        Verdict::Unknown => Phase::Blocked,
    };
    let failed = failures(&found.probes)
        .take(FAILURES_SHOWN)
        .map(|probe| clipped(&format!("{}: {}", probe.name(), probe.detail), 300));
    let summary = json!({
        "verdict": found.verdict,
        "frontends": found.frontends,
        "parity": found.parity.as_ref().map(ToString::to_string),
        "api_differences": found.api.as_ref().map(|api| api.wrong),
        "probes": ProbeResult::tally(&found.probes),
        "failed_probes": failed.collect::<Vec<_>>(),
        "passed_probes": passed.collect::<Vec<_>>(),
        "sync": reading.sync,
        "programming": reading.programming,
        "conntrack": reading.conntrack,
    });
    Outcome { phase, message: clipped(&found.message, 1024), summary }
}

/// On a large or slow node, kube-proxy needs a while for new Services. That is no fault.
pub fn await_fixtures(host: &Host) {
    let start = Instant::now();
    let is_behind = || {
        rules::verify(host)
            .api
            .is_some_and(|api| api.failures.iter().any(|line| line.contains(FIXTURES_NAMESPACE)))
    };
    while is_behind() && start.elapsed() < CATCHING_UP {}
}

fn verify(host: &Host, probes: &Probes, targets: &Targets, may_change: bool) -> Verification {
    let mut found = rules::verify(host);
    found.probes = probes.run(host, targets, Depth::Full, may_change);
    let tally = ProbeResult::tally(&found.probes);
    let any_passed = found.probes.iter().any(|probe| probe.status == ProbeStatus::Pass);
    (found.verdict, found.message) =
        match (failures(&found.probes).next(), proxyshift_handover::pending(&host.state)) {
            (Some(first), _) => {
                (Verdict::Wrong, format!("Probes: {tally}. {} failed: {}", first.name(), first.detail))
            }
            (None, Ok(Some(handover))) => {
                (Verdict::Unknown, format!("kube-proxy's rules do not decide the traffic: {handover}"))
            }
            (None, _) if any_passed => (found.verdict, format!("{}. Probes: {tally}", found.message)),
            (None, _) => (found.verdict, format!("{}. No traffic was sent", found.message)),
        };
    found
}

fn failures(probes: &[ProbeResult]) -> impl Iterator<Item = &ProbeResult> {
    probes.iter().filter(|probe| probe.status == ProbeStatus::Fail)
}

fn describe(page: &mut Page, found: &Verification) {
    // Without fixtures, every probe is skipped for the one reason.
    let (unrun, run): (Vec<_>, Vec<_>) =
        found.probes.iter().partition(|probe| probe.status == ProbeStatus::Skipped && probe.family.is_none());
    if !run.is_empty() {
        page.table(
            ["PROBE", "FAMILY", "RESULT", "SEEN"],
            run.iter().map(|probe| {
                let style = match probe.status {
                    ProbeStatus::Pass => PLAIN,
                    ProbeStatus::Skipped => WARN,
                    ProbeStatus::Fail => BAD,
                };
                (
                    style,
                    [
                        probe.id.clone(),
                        probe.family.map_or("-", |family| family.as_str()).to_owned(),
                        probe.status.to_string(),
                        probe.detail.clone(),
                    ],
                )
            }),
        );
        page.gap();
    }
    unrun.first().inspect(|probe| {
        page.line(WARN, format!("Skipped {}: {}", counted(unrun.len(), "probe"), probe.detail))
    });
    if let Some(parity) = &found.parity {
        page.line(PLAIN, format!("Against the rules before the last handover: {parity}"));
        parity.warnings.iter().for_each(|line| page.line(WARN, format!("  {line}")));
        parity.failures.iter().for_each(|line| page.line(BAD, format!("  {line}")));
    }
    if let Some(api) = &found.api {
        page.line(PLAIN, format!("Against the API: {}", counted(api.wrong, "difference")));
        api.failures.iter().for_each(|line| page.line(BAD, format!("  {line}")));
    }
    found.not_understood.iter().for_each(|rule| page.line(BAD, format!("Not understood: {rule}")));
    found.skipped.iter().for_each(|reason| page.line(PLAIN, format!("Left out: {reason}")));
    let style = match found.verdict {
        Verdict::Fine => GOOD,
        Verdict::Wrong => BAD,
        Verdict::Unknown => WARN,
    };
    page.line(style, &found.message);
}
