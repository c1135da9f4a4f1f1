//! Proves that a node serves its Services: by its rules, and by real traffic.

mod junit;

use std::time::Duration;

use proxyshift_driver::{
    Host, Probes,
    verification::{Verdict, Verification},
};
use proxyshift_model::{ProbeStatus, counted};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, WARN};
use serde_json::json;

use crate::switching::{Targets, duration};

pub const EXAMPLES: &str = "\
With an operator's KUBECONFIG it makes echo pods and Services in the namespace proxyshift-verify, and removes them.

Examples:
  proxyshift verify
  proxyshift verify --keep 2h                 leave the fixtures, for a handover or the agent
  proxyshift verify --target http://10.96.0.50/healthz -o junit";

/// If this process dies, the cluster removes the fixtures after so long.
const SHORT_LIFETIME: Duration = Duration::from_secs(300);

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
        probes.await_rules(host);
    }
    let mut found = probes.verify(host, &args.targets.urls, true);
    let wants_traffic = args.keep.is_some() || args.image.is_some() || probes.has_created();
    if let (Verdict::Fine, true, Err(why)) = (&found.verdict, wants_traffic, probes.usable()) {
        (found.verdict, found.message) = (Verdict::Unknown, format!("{}: {why}", found.message));
    }
    if probes.has_created() && (args.keep.is_none() || probes.usable().is_err()) {
        found.skipped.extend(
            probes.remove().err().map(|error| format!("the fixtures stay until they expire: {error}")),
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
        page.line(
            PLAIN,
            format!("Against the API, found by {}: {}", api.found_by, counted(api.wrong, "difference")),
        );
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
