use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use proxyshift_bundle::{Bundle, RECORDING};
use proxyshift_driver::Host;
use proxyshift_model::Mode;
use proxyshift_rehearsal::{AskedFlow, Ending, Error, Origin, Recording, Rehearsal, Tried};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, WARN};
use serde_json::json;

pub const EXAMPLES: &str = "\
Exits 1 if a flow changes. `proxyshift check` says which changes matter, and how to fix them.

Examples:
  proxyshift rehearse
  proxyshift rehearse --flow 192.0.2.7,192.168.1.10,30080
  proxyshift rehearse --flow eth1,192.0.2.7,192.168.1.10,30080 --flow host,10.96.0.10,53/udp
  proxyshift rehearse --bundle worker-1.tar.gz";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,
    /// One more flow to try: [LINK,]SOURCE,DESTINATION,PORT[/PROTOCOL]. The source may be `host`
    #[arg(long, value_name = "FLOW")]
    flow: Vec<AskedFlow>,
    /// Rehearse the node that this bundle was made on, instead of this one
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub fn run(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let (recorded, own);
    let result = match &args.bundle {
        Some(path) => {
            let recording = read(path).with_context(|| format!("cannot read {}", path.display()))?;
            recorded = (recording.mode() != Some(args.to))
                .then(|| recording.rehearse(&host.finder.host_root, args.to, &args.flow));
            recorded.as_ref()
        }
        None => {
            let facts = host.facts(args.to, host.finder.observe());
            own = facts.needs_rehearsal().then(|| host.rehearse(&facts, &args.flow, false));
            own.as_ref().map(|rehearsed| &rehearsed.result)
        }
    };
    let Some(result) = result else {
        let message = format!("There is no move to {} mode to rehearse on this node.", args.to);
        let json = || json!({"target": args.to, "flows": [], "not_rehearsed": [], "message": message});
        format.print(json, |page| page.line(GOOD, &message));
        return Ok(Exit::Done);
    };
    let rehearsal = match result {
        Ok(rehearsal) => rehearsal,
        Err(error @ (Error::NoLink(_) | Error::NoRoute(_))) => bail!("--flow: {error}"),
        Err(error) => {
            format.error("proxyshift", format!("the move could not be rehearsed: {error}"));
            return Ok(Exit::CouldNotCheck);
        }
    };
    let refusal = if let Ending::Refused(words) = &rehearsal.ending { &words[..] } else { &[] };
    let json = || json!({"target": args.to, "flows": rehearsal.flows, "not_rehearsed": rehearsal.not_rehearsed, "kube_proxy_errors": refusal});
    format.print(json, |page| describe(page, rehearsal, refusal));
    Ok(if refusal.is_empty() && !rehearsal.flows.iter().any(|tried| tried.changed) {
        Exit::Done
    } else {
        Exit::NotDone
    })
}

fn read(path: &Path) -> anyhow::Result<Recording> {
    Ok(ciborium::from_reader(Bundle::read(File::open(path)?)?.get(RECORDING)?)?)
}

/// What changed or was asked for comes last, so that it stays on the screen.
fn describe(page: &mut Page, rehearsal: &Rehearsal, refusal: &[String]) {
    let mut flows: Vec<&Tried> = rehearsal.flows.iter().collect();
    flows.sort_by_key(|tried| (tried.flow.origin == Origin::Asked, tried.changed));
    let row = |Tried { flow, before, during, after, changed, .. }: &&Tried| {
        let later = |outcome| if outcome == before { "same".to_owned() } else { format!("{outcome:#}") };
        let to = format!("{} {}/{}", flow.target, flow.destination, flow.protocol);
        (
            if *changed { WARN } else { PLAIN },
            [flow.client.to_string(), to, before.to_string(), later(during), later(after)],
        )
    };
    page.table(["FROM", "TO", "BEFORE", "DURING", "AFTER"], flows.iter().map(row));
    page.gap();
    let rules = flows
        .iter()
        .flat_map(|tried| &tried.changes)
        .filter_map(|change| Some(change.rule.as_ref()?.to_string()));
    std::collections::BTreeSet::from_iter(rules)
        .iter()
        .for_each(|rule| page.line(WARN, format!("Changes are decided by {rule}.")));
    rehearsal
        .not_rehearsed
        .iter()
        .for_each(|gap| page.line(PLAIN, format!("Not rehearsed: {}: {}.", gap.what, gap.detail)));
    refusal.iter().for_each(|words| page.line(BAD, format!("kube-proxy: {words}")));
    let count = rehearsal.count();
    page.line(if count.changed == 0 && refusal.is_empty() { GOOD } else { BAD }, format!("{count}."));
}
