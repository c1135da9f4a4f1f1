use std::collections::BTreeSet;

use proxyshift_driver::Host;
use proxyshift_model::{Finding, Mode, Preflight, Severity, UnknownId, Verdict, counted, parse_waivers};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, Style, WARN};
use serde_json::json;

pub const EXAMPLES: &str = "\
Examples:
  proxyshift check                           can this node move to nftables mode?
  proxyshift check --to iptables             is the way back open?
  proxyshift check --waive forward-policy    accept one finding
  proxyshift explain forward-policy          what that finding means, and what to do";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,

    /// List the checks that pass too
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    waivers: Waivers,
}

#[derive(clap::Args, Debug)]
pub struct Waivers {
    /// Findings that must not stop the move
    #[arg(long, value_name = "ID,...", value_parser = waivers)]
    waive: Vec<BTreeSet<String>>,
}

impl Waivers {
    pub fn ids(&self) -> BTreeSet<String> {
        self.waive.iter().flatten().cloned().collect()
    }
}

fn waivers(text: &str) -> Result<BTreeSet<String>, UnknownId> {
    let (known, unknown) = parse_waivers(text);
    unknown.into_iter().next().map_or(Ok(known), Err)
}

pub fn run(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let report = host.check(args.to, args.waivers.ids());
    format.print(|| json!(report), |page| describe(page, &report, args.all));
    Ok(exit(report.verdict))
}

pub fn exit(verdict: Verdict) -> Exit {
    match verdict {
        Verdict::Ready | Verdict::NotApplicable => Exit::Done,
        Verdict::Blocked => Exit::NotDone,
        Verdict::Unknown => Exit::CouldNotCheck,
    }
}

fn style(status: Severity) -> Style {
    match status {
        Severity::Pass => PLAIN,
        Severity::Waived | Severity::Warn => WARN,
        Severity::Unknown | Severity::Block => BAD,
    }
}

/// What passed comes first, so that what needs the operator stays on the screen.
fn describe(page: &mut Page, report: &Preflight, all: bool) {
    let passed = report.with_status(Severity::Pass);
    if all {
        page.table(
            ["", "", ""],
            passed.map(|finding| (PLAIN, ["pass".to_owned(), finding.id.clone(), finding.summary.clone()])),
        );
    } else {
        page.line(PLAIN, format!("{} passed: --all lists them.", counted(passed.count(), "check")));
    }
    report.rehearsed.iter().for_each(|flows| page.line(PLAIN, format!("Rehearsal: {flows}.")));
    describe_raised(page, report);
}

pub fn describe_raised(page: &mut Page, report: &Preflight) {
    for finding in Severity::ALL[1..].iter().flat_map(|&status| report.with_status(status)) {
        page.gap();
        let status = finding.status.as_str().to_uppercase();
        page.line(style(finding.status), format!("{status}   {}: {}", finding.id, finding.summary));
        if finding.status == Severity::Waived {
            continue;
        }
        finding.evidence.iter().for_each(|line| page.line(PLAIN, format!("  - {line}")));
        if let Some(fix) = &finding.fix {
            page.line(PLAIN, "  Fix:");
            // At the margin, so that configuration can be pasted as it stands.
            fix.lines().for_each(|line| page.line(GOOD, line));
        }
    }
    page.gap();
    page.line(if exit(report.verdict) == Exit::Done { GOOD } else { BAD }, report.headline());
    if let Some(Finding { id, .. }) =
        report.with_status(Severity::Block).chain(report.with_status(Severity::Unknown)).next()
    {
        page.line(PLAIN, format!("To learn more: proxyshift explain {id}. To accept it: --waive {id}"));
    }
}
