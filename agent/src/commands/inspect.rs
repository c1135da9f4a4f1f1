use proxyshift_dataplane::{Assessment, Holding, Owner, Usage, inventory};
use proxyshift_driver::Host;
use proxyshift_kernel::Source;
use proxyshift_model::{Family, Form, KubeProxy, Mode, Observation, SyncState, counted};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, Style, WARN};
use serde_json::{Map, Value, json};

use super::{Exclusions, listed};

pub const EXAMPLES: &str = "\
Examples:
  proxyshift inspect
  proxyshift inspect -o json | jq .residue.total";

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    exclusions: Exclusions,
}

pub fn run(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let observation = host.finder.observe();
    let assessment = Assessment::read(&host.finder.host_root, &observation, &args.exclusions.exclude_cidrs);
    let interrupted = host.interrupted();
    format.print(
        || {
            let mut report = to_json(&observation, &assessment);
            report["interrupted"] = json!(interrupted);
            report
        },
        |page| {
            to_text(page, &observation, &assessment);
            interrupted.iter().for_each(|note| page.line(WARN, format!("Note: {note}.")));
        },
    );
    Ok(if assessment.problems.is_empty() { Exit::Done } else { Exit::CouldNotCheck })
}

fn residue_totals(assessment: &Assessment) -> (usize, usize) {
    (assessment.residue().count(), assessment.residue().filter(|owned| owned.catching).count())
}

pub fn to_json(observation: &Observation, assessment: &Assessment) -> Value {
    let (snapshot, proxy) = (&assessment.snapshot, observation.proxy());
    let (total, catching) = residue_totals(assessment);
    let holding = |holding: &Holding| {
        let own =
            if let Owner::KubeProxy(mode, standing) = holding.owner { Some((mode, standing)) } else { None };
        let objects: Map<_, _> =
            holding.objects.iter().map(|(kind, count)| (kind.replace(' ', "_"), json!(count))).collect();
        json!({
            "owner": holding.owner.to_string(),
            "mode": own.map(|(mode, _)| mode),
            "standing": own.map(|(_, standing)| standing),
            "place": holding.place,
            "objects": objects,
            "catching": holding.catching,
            "names": holding.names,
        })
    };
    let presence = |source: &Source<()>| match source {
        Source::Present(()) => "present",
        Source::Absent => "absent",
        Source::Unreadable(_) => "unreadable",
    };
    json!({
        "mode": {
            "configured": proxy.and_then(|proxy| proxy.configured.as_ref()).map(|configured| configured.mode),
            "running": observation.running_mode(),
            "programmed": assessment.programmed_modes(),
        },
        "kube_proxy": proxy,
        "programmed": assessment.programmed,
        "residue": {
            "total": total,
            "catching": catching,
            "by_kind": assessment.residue_counts(),
            "unknown_because": assessment.why_residue_is_unknown(),
        },
        "inventory": inventory(assessment).iter().map(holding).collect::<Vec<_>>(),
        "conntrack": snapshot.conntrack.get(),
        "sysctls": snapshot.sysctls.iter().map(|(name, value)| (name.to_string(), json!(value.get()))).collect::<Map<_, _>>(),
        "sources": snapshot.sources().iter().map(|(name, source)| (name.to_string(), json!(presence(source)))).collect::<Map<_, _>>(),
        "problems": assessment.problems,
    })
}

fn to_text(page: &mut Page, observation: &Observation, assessment: &Assessment) {
    let (snapshot, proxy) = (&assessment.snapshot, observation.proxy());
    page.line(
        PLAIN,
        format!(
            "kube-proxy: {}",
            match observation {
                Observation::Running(proxy) => describe(proxy),
                Observation::Absent => "not running".to_owned(),
                Observation::Unknown(_) => "unknown".to_owned(),
            }
        ),
    );
    page.gap();
    page.table(["CONFIGURED", "RUNNING", "PROGRAMMED"], [modes(observation, assessment)]);
    page.gap();

    let holdings = inventory(assessment);
    if !holdings.is_empty() {
        page.table(["OWNER", "WHERE", "OBJECTS", "STATE"], holdings.iter().map(row));
        page.gap();
    }
    if let Some(conntrack) = snapshot.conntrack.get() {
        page.line(
            PLAIN,
            format!(
                "conntrack: {} of {} entries; {} dropped, {} dropped early, {} failed inserts, {} invalid",
                conntrack.entries,
                conntrack.limit,
                conntrack.drop,
                conntrack.early_drop,
                conntrack.insert_failed,
                conntrack.invalid
            ),
        );
    }
    let short = |name: &str| {
        name.strip_prefix("net.ipv6.conf.all.").map_or_else(
            || name.rsplit('.').next().unwrap_or(name).replace("nf_conntrack_", ""),
            |rest| format!("ipv6.{rest}"),
        )
    };
    let shown =
        snapshot.sysctls.iter().filter(|(name, _)| !name.contains("timeout") && !name.contains(".vs."));
    let settings: Vec<String> =
        shown.filter_map(|(name, value)| Some(format!("{}={}", short(name), value.get()?))).collect();
    page.line(PLAIN, format!("sysctls:   {}", settings.join(" ")));
    page.gap();

    let noted = proxy
        .iter()
        .flat_map(|proxy| &proxy.problems)
        .filter(|problem| !assessment.problems.contains(problem));
    noted.for_each(|problem| page.line(WARN, format!("Note: {problem}")));
    assessment.problems.iter().for_each(|problem| page.line(BAD, format!("Could not check: {problem}")));
    match (residue_totals(assessment), assessment.why_residue_is_unknown()) {
        ((0, _), None) => page.line(GOOD, "No residue."),
        ((0, _), Some(_)) if !assessment.problems.is_empty() => {}
        ((0, _), Some(reason)) => page.line(WARN, format!("Nothing counts as residue yet: {reason}.")),
        ((total, 0), _) => page.line(
            WARN,
            format!(
                "Residue: {}, all inert. Preview its removal: proxyshift cleanup",
                counted(total, "object")
            ),
        ),
        ((total, catching), _) => page.line(
            BAD,
            format!(
                "Residue: {}, {catching} still catching packets. Preview its removal: proxyshift cleanup",
                counted(total, "object")
            ),
        ),
    }
}

fn describe(proxy: &KubeProxy) -> String {
    let release = proxy.release.map(|release| format!("v{release}"));
    let process = proxy.process.as_ref().map(|process| match process.form {
        Form::Process => format!("pid {}", process.pid),
        Form::Pod => format!("pid {} in a pod", process.pid),
        Form::Embedded => format!("inside {} (pid {})", process.program, process.pid),
    });
    let synced: Vec<&str> = Family::ALL
        .into_iter()
        .filter(|&family| proxy.sync.last(family).is_some())
        .map(Family::as_str)
        .collect();
    let sync = match &proxy.sync {
        SyncState::Unknown { .. } => "sync unknown".to_owned(),
        _ if synced.is_empty() => "not synced yet".to_owned(),
        SyncState::Shared { .. } => "synced".to_owned(),
        SyncState::PerFamily { .. } => format!("synced {}", synced.join(" and ")),
    };
    release.into_iter().chain(process).chain([sync]).collect::<Vec<_>>().join(", ")
}

fn modes(observation: &Observation, assessment: &Assessment) -> (Style, [String; 3]) {
    let (running, configured) =
        (observation.running_mode(), observation.proxy().and_then(|proxy| proxy.configured.as_ref()));
    let mut programmed: Vec<String> =
        (assessment.programmed.iter())
            .map(|plane| {
                if plane.mode == Mode::Iptables { plane.backend.to_string() } else { plane.mode.to_string() }
            })
            .collect();
    programmed.dedup();
    let agree = running.is_some()
        && configured.is_none_or(|configured| Some(configured.mode) == running)
        && programmed.len() == 1
        && assessment.programmed_modes().first() == running.as_ref();
    let absent = if *observation == Observation::Absent { "-" } else { "unknown" };
    let cells = [
        configured.map_or(absent.to_owned(), |configured| {
            format!("{}{}", configured.mode, if configured.defaulted { " (unset)" } else { "" })
        }),
        running.map_or(absent.to_owned(), |mode| mode.to_string()),
        if programmed.is_empty() { "-".to_owned() } else { programmed.join(" + ") },
    ];
    (if agree { GOOD } else { WARN }, cells)
}

fn row(holding: &Holding) -> (Style, [String; 4]) {
    let (style, state) = match holding.owner {
        Owner::KubeProxy(_, Usage::Live) => (GOOD, "live".to_owned()),
        Owner::KubeProxy(_, Usage::Unproven) => (WARN, "may be in use".to_owned()),
        Owner::KubeProxy(_, Usage::Residue) if holding.catching > 0 => {
            (BAD, "residue, catching packets".to_owned())
        }
        Owner::KubeProxy(_, Usage::Residue) => (WARN, "residue, inert".to_owned()),
        Owner::Neighbour(_) | Owner::Unknown => (PLAIN, String::new()),
    };
    let owner = match holding.owner {
        Owner::KubeProxy(mode, _) => format!("kube-proxy ({mode})"),
        other => other.to_string(),
    };
    let mut objects = listed(holding.objects.iter().map(|(noun, count)| (*noun, *count)));
    if let Some(first) = holding.names.first() {
        objects += &format!(
            " ({}{})",
            proxyshift_model::clipped(first, 32),
            if holding.names.len() > 1 { ", ..." } else { "" }
        );
    }
    (style, [owner, holding.place.to_owned(), objects, state])
}
