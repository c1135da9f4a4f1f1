use jiff::Timestamp;
use proxyshift_cleanup::{Cleanup, Error, Plan, Selection};
use proxyshift_driver::Host;
use proxyshift_model::{HistoryEntry, Mode, Phase, counted};
use proxyshift_terminal::{Exit, Format, GOOD, HEADING, PLAIN, Page, WARN};
use serde_json::{Value, json};

use super::{Exclusions, history, listed};

pub const EXAMPLES: &str = "\
Examples:
  proxyshift cleanup                        preview
  proxyshift cleanup --list                 preview, object by object
  proxyshift cleanup --apply                back up, then remove
  proxyshift cleanup --mode ipvs --apply    only ipvs mode's; also works with no kube-proxy running";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Only what these modes left. Needed when no kube-proxy runs. The live mode is always refused
    #[arg(long, value_name = "MODE,...", value_delimiter = ',')]
    mode: Vec<Mode>,

    /// Back up and remove, instead of previewing
    #[arg(long)]
    apply: bool,

    /// Name every object
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    exclusions: Exclusions,
}

pub fn run(host: &Host, args: Args, format: Format) -> anyhow::Result<Exit> {
    let selection = Selection {
        modes: args.mode,
        exclude_cidrs: args.exclusions.exclude_cidrs,
        without_proxy: true,
        behind_standby: false,
    };
    let done = match args.apply {
        true => apply(host, &selection, &history::user())?,
        false => {
            Cleanup { plan: host.with_cleaner(|cleaner| cleaner.plan(&selection))?, ..Cleanup::default() }
        }
    };
    let plan = &done.plan;
    let json = || {
        json!({
            "applied": args.apply,
            "totals": totals(plan),
            "remove": plan.remove,
            "keep": plan.keep,
            "cautions": plan.cautions,
            "backup": done.backup,
            "conntrack_deleted": done.conntrack_deleted,
        })
    };
    format.print(json, |page| {
        describe(page, plan, if args.apply { "REMOVED" } else { "TO REMOVE" }, args.list);
        plan.cautions.iter().for_each(|caution| page.line(WARN, format!("Caution: {caution}.")));
        host.interrupted().inspect(|note| page.line(WARN, format!("Note: {note}.")));
        let style = if plan.keep.is_empty() { GOOD } else { WARN };
        page.line(style, if args.apply { applied(&done) } else { previewed(plan) });
        match &done.backup {
            Some(backup) => page.line(PLAIN, format!("To undo: proxyshift restore {backup}")),
            None if !plan.remove.is_empty() => {
                page.line(PLAIN, "Nothing was changed. To remove them, add --apply.")
            }
            None => {}
        }
    });
    Ok(if plan.keep.is_empty() { Exit::Done } else { Exit::NotDone })
}

pub fn apply(host: &Host, selection: &Selection, asked_by: &str) -> Result<Cleanup, Error> {
    let lock = host.lock_for_cleanup()?;
    host.record(&lock, HistoryEntry::begin("cleanup", asked_by, Timestamp::now()), |entry| {
        let result = host.with_cleaner(|cleaner| cleaner.apply(&lock, selection));
        match &result {
            Ok(done) => entry.end(phase(done), &applied(done)),
            Err(error) => entry.end(phase_after(error), &error.to_string()),
        }
        result
    })
}

pub fn phase(done: &Cleanup) -> Phase {
    if done.plan.keep.is_empty() { Phase::Succeeded } else { Phase::Blocked }
}

pub fn phase_after(error: &Error) -> Phase {
    if matches!(error, Error::Refused(_) | Error::Unchecked(_)) { Phase::Blocked } else { Phase::Failed }
}

fn describe(page: &mut Page, plan: &Plan, heading: &str, every_object: bool) {
    if every_object && !plan.remove.is_empty() {
        page.table(
            ["MODE", heading],
            plan.remove.iter().map(|removal| (PLAIN, [removal.mode.to_string(), removal.object.to_string()])),
        );
        page.gap();
    } else if !plan.remove.is_empty() {
        let rows = plan.totals().into_iter().map(|((mode, place), counts)| {
            (
                PLAIN,
                [
                    mode.to_string(),
                    place.to_owned(),
                    listed(counts.into_iter().map(|(kind, count)| (kind.noun(), count))),
                ],
            )
        });
        page.table(["MODE", "WHERE", heading], rows);
        page.gap();
    }
    if !plan.keep.is_empty() {
        page.line(HEADING, "KEPT");
        match every_object {
            true => {
                plan.keep.iter().for_each(|kept| page.line(WARN, format!("{}: {}", kept.object, kept.reason)))
            }
            false => plan.kept_lines().into_iter().for_each(|line| page.line(WARN, line)),
        }
        page.gap();
    }
}

pub fn totals(plan: &Plan) -> Value {
    plan.totals()
        .into_iter()
        .map(|((mode, place), objects)| json!({ "mode": mode, "place": place, "objects": objects }))
        .collect()
}

pub fn previewed(plan: &Plan) -> String {
    summarize("Would remove", plan, "")
}

pub fn applied(done: &Cleanup) -> String {
    let flows = match done.conntrack_deleted {
        0 => String::new(),
        deleted => format!(" and {}", counted(deleted, "stale conntrack entry")),
    };
    summarize("Removed", &done.plan, &flows)
}

fn summarize(verb: &str, plan: &Plan, also: &str) -> String {
    let removed = match plan.remove.len() {
        0 => "Nothing to remove".to_owned(),
        count => format!("{verb} {}{also}", counted(count, "object")),
    };
    match plan.kept_lines().first() {
        None => format!("{removed}."),
        Some(first) => format!("{removed}; {} must stay ({first}).", plan.keep.len()),
    }
}
