//! `migrate`, `restart`, `rollback` and `abort`: four ways into one handover.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{bail, ensure};
use proxyshift_driver::{Handover, Host, pending, request_abort};
use proxyshift_handover::{Event, Options, Outcome, Report, Request, Soak};
use proxyshift_model::{Mode, Phase, Severity, Signal, SignalVerdict, Step, counted};
use proxyshift_state::Lock;
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, WARN, progress};
use serde_json::json;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
    low_level::emulate_default_handler,
};

use super::{
    check::{self, Waivers},
    history,
};
use crate::{guarding, soaking::Soaking, switching::Switching};

pub const EXAMPLES: &str = r#"Ctrl-C turns back safely. After a crash, run the same command again, or abort.

Examples:
  proxyshift migrate --to nftables --dry-run
  proxyshift migrate --to nftables          arm the node, then wait for someone to restart kube-proxy
  proxyshift migrate --to nftables --exec \
    'sed -i "s/^mode:.*/mode: $PROXYSHIFT_MODE/" /etc/kube-proxy.yaml && systemctl restart kube-proxy'"#;

pub const RESTART_EXAMPLES: &str = r#"If the new kube-proxy fails, the command runs again with $PROXYSHIFT_DIRECTION set to `back`.

Examples:
  proxyshift restart                        arm the node, then wait for someone to restart kube-proxy
  proxyshift restart --exec 'systemctl restart kube-proxy'"#;

const STOPPING: &str =
    "Stopping safely: the node goes back, unless the new rules serve already. Ctrl-C again leaves at once.";
const STOPPED: &str =
    "Left unfinished. Any standby goes on serving: run the same command to go on, or `proxyshift abort`.";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,

    #[command(flatten)]
    judged: Judged,
}

#[derive(clap::Args, Debug)]
pub struct Judged {
    #[command(flatten)]
    common: Common,

    #[command(flatten)]
    soaking: Soaking,
}

#[derive(clap::Args, Debug)]
pub struct Common {
    #[command(flatten)]
    switching: Switching,

    #[command(flatten)]
    waivers: Waivers,

    /// Check the node and print the steps, changing nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn migrate(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    hand_over(
        host,
        &args.judged.common,
        Request::Migrate(args.to),
        Some(args.judged.soaking.settings()),
        format,
    )
}

pub fn restart(host: &Host, args: &Judged, format: Format) -> anyhow::Result<Exit> {
    hand_over(host, &args.common, Request::Restart, Some(args.soaking.settings()), format)
}

pub fn rollback(host: &Host, args: &Common, format: Format) -> anyhow::Result<Exit> {
    hand_over(host, args, Request::Rollback, None, format)
}

fn hand_over(
    host: &Host,
    args: &Common,
    request: Request,
    soak: Option<Soak>,
    format: Format,
) -> anyhow::Result<Exit> {
    let options = Options { waived: args.waivers.ids(), dry_run: args.dry_run, soak, ..Options::default() };
    let outcome = run(host, &host.lock()?, &args.switching, request, options, format)?;
    let Some(report) = outcome.report else { bail!(outcome.message) };
    let planned: Vec<Step> =
        Step::between(report.from, report.to, soak.is_some_and(|soak| !soak.watch.is_zero()))
            .into_iter()
            .chain(soak.filter(|soak| !soak.period.is_zero()).map(|_| Step::Soak))
            .filter(|_| args.dry_run && (report.from != report.to || request == Request::Restart))
            .collect();
    format.print(
        || {
            let mut object = json!(report);
            object["planned"] = json!(planned);
            object
        },
        |page| describe(page, &report, &planned),
    );
    Ok(match (report.phase, &report.preflight) {
        (Phase::Succeeded, _) => Exit::Done,
        (Phase::Blocked, Some(preflight)) => check::exit(preflight.verdict).max(Exit::NotDone),
        _ => Exit::NotDone,
    })
}

pub fn abort(host: &Host, switching: &Switching, format: Format) -> anyhow::Result<Exit> {
    let mut interrupted = None;
    let lock = loop {
        match host.state.lock() {
            Err(proxyshift_state::Error::Busy(_)) => {
                interrupted = interrupted.or(pending(&host.state)?.map(|journal| (journal.from, journal.to)));
                request_abort(&host.state)?;
                thread::sleep(Duration::from_millis(100));
            }
            Err(_) => break host.lock()?,
            Ok(lock) => break lock,
        }
    };
    let Outcome { phase, message, report } =
        run(host, &lock, switching, Request::Abort { interrupted }, Options::default(), format)?;
    ensure!(phase == Phase::Succeeded, message);
    format.print(|| json!({ "message": message, "handover": report }), |page| page.line(GOOD, &message));
    Ok(Exit::Done)
}

/// Runs a handover that shows its steps, and that a signal turns back. A second Ctrl-C ends the
/// process, and leaves the standby serving.
fn run(
    host: &Host,
    lock: &Lock,
    switching: &Switching,
    request: Request,
    options: Options,
    format: Format,
) -> anyhow::Result<Outcome> {
    let (abort, mut signals) = (Arc::new(AtomicBool::new(false)), Signals::new([SIGINT, SIGTERM, SIGHUP])?);
    let interrupted = abort.clone();
    thread::Builder::new().spawn(move || {
        for signal in signals.forever() {
            if !interrupted.swap(true, Ordering::Relaxed) {
                // Output that has stalled must not keep this thread from the next signal.
                let _ = thread::Builder::new().spawn(move || format.say(WARN, STOPPING));
            } else if signal == SIGINT {
                proxyshift_carry_over::hold_no_more();
                let (said, is_said) = std::sync::mpsc::channel();
                let _ = thread::Builder::new().spawn(move || {
                    progress::clear();
                    format.say(WARN, STOPPED);
                    said.send(())
                });
                let _ = is_said.recv_timeout(Duration::from_secs(1));
                let _ = emulate_default_handler(SIGINT);
            }
        }
    })?;
    let (command, targets, on_event) =
        (switching.exec.as_deref(), &switching.targets.urls, &|event| show(event, format));
    let handover = Handover { host, lock, command, targets, abort: &abort, on_event };
    let result =
        guarding::run(handover, request, Options { timeout: switching.timeout, ..options }, &history::user());
    progress::clear();
    Ok(result?)
}

fn show(event: Event, format: Format) {
    let mut page = Page::default();
    match event {
        Event::Began { step, is_turning_back, .. } => {
            let text = format!("{}{}", if is_turning_back { "Going back: " } else { "" }, step.title());
            return progress::show(format, step as usize, Step::Soak as usize + 1, &text);
        }
        Event::Ended(timing) => {
            page.line(
                if timing.ok { PLAIN } else { BAD },
                format!(
                    "{:<27} {:>6.2} s   {}",
                    timing.step.title(),
                    timing.took.as_secs_f64(),
                    timing.detail
                ),
            );
        }
        Event::Notice(text) | Event::Armed { instructions: text, .. } => page.line(WARN, text),
        Event::TurnedBack(reason) => page.line(BAD, format!("Turning back: {reason}.")),
    }
    if format == Format::Table { page.show() } else { page.show_aside() }
}

fn describe(page: &mut Page, report: &Report, planned: &[Step]) {
    if let (Phase::Blocked, Some(preflight)) = (report.phase, &report.preflight) {
        return check::describe_raised(page, preflight);
    }
    page.gap();
    if !planned.is_empty() {
        page.line(PLAIN, "It would:");
        planned
            .iter()
            .for_each(|step| page.line(PLAIN, format!("  - {}", step.purpose(report.from, report.to))));
        page.gap();
    }
    // Figures are worth a table where they were asked for, or tell of harm.
    let has_soaked = report.steps.iter().any(|timing| timing.step == Step::Soak);
    let is_shown = |signal: &&Signal| {
        signal.verdict == SignalVerdict::Regressed || (has_soaked && signal.verdict == SignalVerdict::Pass)
    };
    if report.signals.iter().any(|signal| is_shown(&signal)) {
        let rows = report.signals.iter().filter(is_shown).map(|Signal { name, before, after, verdict }| {
            let style = if *verdict == SignalVerdict::Regressed { BAD } else { PLAIN };
            (style, [name.to_string(), before.clone(), after.clone(), verdict.to_string()])
        });
        page.table(["SIGNAL", "BEFORE", "AFTER", "VERDICT"], rows);
        page.gap();
    }
    let unjudged =
        report.signals.iter().filter(|signal| has_soaked && signal.verdict == SignalVerdict::NotEnoughData);
    let unjudged = Vec::from_iter(unjudged.map(|signal| signal.name)).join(", ");
    let has_watched = report.steps.iter().any(|timing| timing.step == Step::Watch);
    let parity = report.parity.iter().flat_map(|parity| parity.failures.iter().chain(&parity.warnings));
    parity.for_each(|line| page.line(WARN, format!("Parity: {line}")));
    report.kept.iter().for_each(|line| page.line(WARN, format!("Kept: {line}")));
    let facts = [
        (!unjudged.is_empty()).then(|| format!("Not enough data to judge: {unjudged}.")),
        (report.parity.is_some() && report.probes_after.is_empty()).then(|| "The rules were compared, with no traffic probes.".to_owned()),
(report.affinity_carried > 0).then(|| format!("Affinity was carried over for {}.", counted(report.affinity_carried, "client"))),
        report.foreign_ipvs_gone_seconds.map(|seconds| format!("Neighbours' virtual servers were gone for at most {:.0} ms.", seconds * 1e3)),
        (report.draining > 0).then(|| format!("For the host's open connections, {} must stay local. The agent, or a later `proxyshift cleanup --apply`, removes the routes once those have closed.", counted(report.draining, "Service address"))),
        report.preflight.as_ref().filter(|all| all.findings.iter().any(|one| one.status != Severity::Pass)).map(|preflight| format!("Check: {}", preflight.headline())),
        report.traffic.as_ref().filter(|_| report.phase == Phase::Succeeded && !has_watched).map(|traffic| format!("Real traffic: {traffic}.")),
    ];
    facts.into_iter().flatten().for_each(|fact| page.line(PLAIN, fact));
    page.line(if report.phase == Phase::Succeeded { GOOD } else { BAD }, &report.message);
}
