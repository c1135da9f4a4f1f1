//! `migrate`, `rollback` and `abort`: three ways into one handover.

use std::{
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::Duration,
};

use anyhow::bail;
use proxyshift_handover::{Event, Handover, Order, Report, Soak, Step, abandon_soak, pending, request_abort};
use proxyshift_model::{Mode, Phase, ProbeResult, SignalVerdict, counted};
use serde_json::json;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    flag,
};

use super::check::{self, Waivers};
use crate::{
    exit::Exit,
    host::Host,
    soaking::Soaking,
    switching::Switching,
    terminal::{BAD, Format, GOOD, PLAIN, Page, WARN},
};

pub const EXAMPLES: &str = r#"Ctrl-C turns back safely. After a crash, run the same command again, or abort.

Examples:
  proxyshift migrate --to nftables --dry-run
  proxyshift migrate --to nftables          arm the node, then wait for someone to restart kube-proxy
  proxyshift migrate --to nftables --exec \
    'sed -i "s/^mode:.*/mode: $PROXYSHIFT_MODE/" /etc/kube-proxy.yaml && systemctl restart kube-proxy'"#;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,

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
    travel(host, &args.common, Some(args.to), Some(args.soaking.settings()), format)
}

pub fn rollback(host: &Host, args: &Common, format: Format) -> anyhow::Result<Exit> {
    travel(host, args, None, None, format)
}

fn travel(
    host: &Host,
    args: &Common,
    to: Option<Mode>,
    soak: Option<Soak>,
    format: Format,
) -> anyhow::Result<Exit> {
    let (lock, order) = (host.lock()?, Order { waived: args.waivers.ids(), dry_run: args.dry_run });
    let report = watched(host, &args.switching, soak, format, |handover| match to {
        Some(to) => handover.migrate(&lock, to, &order),
        None => handover.rollback(&lock, &order),
    })??;
    let planned: Vec<Step> = Step::between(report.from, report.to)
        .chain(soak.filter(|soak| !soak.period.is_zero()).map(|_| Step::Soak))
        .filter(|_| args.dry_run && report.from != report.to)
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
    let mut running = None;
    let lock = loop {
        match host.state.lock() {
            Err(proxyshift_state::Error::Busy(_)) => {
                running = running.or(pending(&host.state)?);
                request_abort(&host.state)?;
                thread::sleep(Duration::from_millis(100));
            }
            Err(_) => break host.lock()?,
            Ok(lock) => break lock,
        }
    };
    let report = watched(host, switching, None, format, |handover| handover.abort(&lock))??;
    let abandoned = if report.is_none() { abandon_soak(&host.state, &lock)? } else { None };
    let message = match (&report, running, host.finder.observe().running_mode()) {
        (Some(report), ..) if report.phase != Phase::RolledBack => bail!("{}", report.message),
        (Some(report), ..) => report.message.clone(),
        (None, Some(was), now) if now == Some(was.to) => {
            bail!("the handover to {} mode had already finished: use rollback", was.to)
        }
        (None, Some(was), _) => format!("The handover has turned back: kube-proxy is in {} mode.", was.from),
        (None, None, _) => abandoned.unwrap_or_else(|| "No handover is running.".to_owned()),
    };
    format.print(|| json!({ "message": message, "handover": report }), |page| page.line(GOOD, &message));
    Ok(Exit::Done)
}

/// Runs a handover that shows its steps, and that a signal turns back. A second Ctrl-C ends the
/// process, and leaves the standby serving.
fn watched<T>(
    host: &Host,
    switching: &Switching,
    soak: Option<Soak>,
    format: Format,
    work: impl FnOnce(Handover<'_>) -> T,
) -> anyhow::Result<T> {
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register(signal, interrupted.clone())?;
    }
    Ok(switching.with_handover(host, soak, &interrupted, &|event| show(&event, format), work))
}

fn show(event: &Event<'_>, format: Format) {
    let mut page = Page::default();
    match event {
        Event::Began(_) => return,
        Event::Ended(timing) => {
            page.line(
                if timing.ok { PLAIN } else { BAD },
                format!("{:<8} {:>6.2} s   {}", timing.step, timing.took.as_secs_f64(), timing.detail),
            );
        }
        Event::Notice(text) => page.line(WARN, text),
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
        page.table(
            ["STEP", "WOULD"],
            planned.iter().map(|step| (PLAIN, [step.to_string(), step.purpose(report.from, report.to)])),
        );
        page.gap();
    }
    if let (Phase::Succeeded, Some(after)) = (report.phase, report.frontends_after) {
        let rows = [
            ["mode".to_owned(), report.from.to_string(), report.to.to_string()],
            ["frontends".to_owned(), report.frontends_before.to_string(), after.to_string()],
        ];
        let probes = (!report.probes_after.is_empty()).then(|| {
            [
                "probes".to_owned(),
                ProbeResult::tally(&report.probes_before),
                ProbeResult::tally(&report.probes_after),
            ]
        });
        page.table(["", "BEFORE", "AFTER"], rows.into_iter().chain(probes).map(|row| (PLAIN, row)));
        page.gap();
    }
    if !report.signals.is_empty() {
        let rows = report.signals.iter().map(|signal| {
            let style = if signal.verdict == SignalVerdict::Regressed { BAD } else { PLAIN };
            (
                style,
                [
                    signal.name.to_owned(),
                    signal.before.clone(),
                    signal.after.clone(),
                    signal.verdict.to_string(),
                ],
            )
        });
        page.table(["SIGNAL", "BEFORE", "AFTER", "VERDICT"], rows);
        page.gap();
    }
    let parity = report.parity.iter().flat_map(|parity| parity.failures.iter().chain(&parity.warnings));
    parity.for_each(|line| page.line(WARN, format!("Parity: {line}")));
    report.kept.iter().for_each(|line| page.line(WARN, format!("Kept: {line}")));
    let facts = [
        report.parity.as_ref().map(|parity| match report.probes_after.is_empty() {
            true => format!("Judged by parity alone, with no traffic probes: {parity}."),
            false => format!("Parity: {parity}."),
        }),
        report.first_sync_seconds.map(|seconds| format!("From the old kube-proxy's end to the first sync, the standby served alone for {seconds:.1} s.")),
        (report.affinity_carried > 0).then(|| format!("Affinity was carried over for {}.", counted(report.affinity_carried, "client"))),
        report.foreign_ipvs_gone_seconds.map(|seconds| format!("Neighbours' virtual servers were gone for at most {:.0} ms.", seconds * 1e3)),
        (report.draining > 0).then(|| "The agent, or a later `proxyshift cleanup --apply`, removes the local routes once those connections have closed.".to_owned()),
        report.preflight.as_ref().map(|preflight| format!("Preflight: {}", preflight.headline())),
    ];
    facts.into_iter().flatten().for_each(|fact| page.line(PLAIN, fact));
    page.line(if report.phase == Phase::Succeeded { GOOD } else { BAD }, &report.message);
}
