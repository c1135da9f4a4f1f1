//! The audit, for people: the answers first, then what lies behind those that are not fine.

use std::collections::BTreeSet;

use proxyshift_model::{Mode, Severity};
use proxyshift_rollout::some_of;
use proxyshift_terminal::{BAD, GOOD, HEADING, PLAIN, Page, Style, WARN};

use super::{
    check::{Check, State},
    cluster::Cluster,
    pools::{Pool, modes_text, tally},
    proxy::Source,
};

const ITEMS_SHOWN: usize = 5;
/// Items that fit in so many characters share a line.
const LINE: usize = 100;

pub fn all(page: &mut Page, clusters: &[Cluster], wide: bool) {
    if clusters.len() > 1 {
        let heading = ["CONTEXT", "VERSION", "DECLARED", "RUN BY", "RUNNING", "CHECKS"];
        page.table(heading, clusters.iter().map(overview));
    }
    for cluster in clusters {
        if clusters.len() > 1 {
            page.gap();
        }
        one(page, cluster, wide);
    }
}

fn overview(cluster: &Cluster) -> (Style, [String; 6]) {
    let unread = || "?".to_owned();
    let distinct = |texts: BTreeSet<String>| if texts.is_empty() { "-".to_owned() } else { some_of(texts) };
    let sources = cluster.kube_proxy.as_ref();
    let declared = sources.map_or_else(unread, |sources| {
        distinct(BTreeSet::from_iter(sources.iter().map(|source| {
            let mode = source.mode.map_or("unknown", Mode::as_str);
            if source.mode_is_default { format!("{mode} (unset)") } else { mode.to_owned() }
        })))
    });
    let run_by = sources.map_or_else(unread, |sources| {
        let replacements = cluster.replacements.iter().flatten().map(|name| name.to_string());
        distinct(sources.iter().map(|source| source.form_text()).chain(replacements).collect())
    });
    let running = cluster.pools.as_ref().map_or_else(unread, modes_text);
    let version = cluster.version.clone().unwrap_or_else(unread);
    (style_of(cluster), [cluster.context.clone(), version, declared, run_by, running, headline(cluster)])
}

fn style_of(cluster: &Cluster) -> Style {
    match cluster.all_checks().all(|check| check.answer.status == State::Ok) {
        _ if !cluster.is_complete() => BAD,
        true => GOOD,
        false => WARN,
    }
}

fn headline(cluster: &Cluster) -> String {
    let states = [State::CouldNotLook, State::Attention, State::Unknown, State::Ok];
    match cluster.error {
        Some(_) => label(State::CouldNotLook).1.to_owned(),
        None => tally(states.map(|state| (cluster.count(state), label(state).1))),
    }
}

fn label(state: State) -> (Style, &'static str) {
    match state {
        State::Ok => (GOOD, "ok"),
        State::Attention => (WARN, "attention"),
        State::Unknown => (PLAIN, "unknown"),
        State::CouldNotLook => (BAD, "COULD NOT LOOK"),
    }
}

fn one(page: &mut Page, cluster: &Cluster, wide: bool) {
    let name = cluster.distribution.map_or("Kubernetes", |distribution| distribution.name);
    let version = cluster.version.as_ref().map(|version| format!(" ({name} {version})")).unwrap_or_default();
    page.line(
        style_of(cluster).bold(),
        format!("Context {}{version}: {}", cluster.context, headline(cluster)),
    );
    if let Some(error) = &cluster.error {
        return page.line(BAD, format!("  {error}"));
    }
    for (title, checks) in [("MOVE TO NFTABLES", &cluster.checks), ("UPGRADE TO 1.37", &cluster.checklist)] {
        page.gap();
        let rows = checks.iter().map(|Check { title, answer, .. }| {
            let (style, state) = label(answer.status);
            (style, [format!("{title:16}"), format!("{state:9}"), answer.summary.clone()])
        });
        page.table([title, "", ""], rows);
    }
    if let Some(pools) = cluster.pools.as_ref().filter(|pools| !pools.is_empty()) {
        page.gap();
        let heading = ["POOL", "NODES", "AGENTS", "RUNNING", "KERNEL", "FINDINGS"];
        page.table(heading, pools.iter().map(|pool| pool_row(pool, wide)));
    }
    cluster.all_checks().for_each(|check| details(page, check, wide));
    let has_moved = |sources: &Vec<Source>| {
        !sources.is_empty() && sources.iter().all(|source| source.mode == Some(Mode::Nftables))
    };
    let is_replaced = cluster.replacements.as_ref().is_some_and(|found| !found.is_empty());
    let is_due = wide || !(is_replaced || cluster.kube_proxy.as_ref().is_some_and(has_moved));
    if let Some(distribution) = cluster.distribution.filter(|_| is_due) {
        page.gap();
        page.line(HEADING, format!("To move this {} cluster", distribution.name));
        distribution.recipe().lines().for_each(|line| page.line(PLAIN, line));
    }
}

fn pool_row(pool: &Pool, wide: bool) -> (Style, [String; 6]) {
    let agents =
        tally([(pool.live(), "live"), (pool.stale_agent.len(), "stale"), (pool.no_agent.len(), "missing")]);
    let mut kernels = Vec::from_iter(pool.kernels.keys().map(String::as_str));
    kernels.sort_by_key(|kernel| proxyshift_model::Release::parse(kernel));
    let mut kernel = match &*kernels {
        [oldest, others @ ..] if !wide && !others.is_empty() => {
            format!("{oldest} and {} newer", others.len())
        }
        all => all.join(", "),
    };
    if !pool.old_kernel.is_empty() {
        kernel += &format!(" ({} too old)", pool.old_kernel.len());
    }
    let count = |status: Severity| {
        (pool.findings.iter().filter(|found| found.status == status).count(), status.as_str())
    };
    let findings = match tally(Severity::ALL.into_iter().rev().map(count)) {
        _ if pool.checked() == 0 => "not checked".to_owned(),
        none if none.is_empty() && pool.checked() < pool.nodes => {
            format!("none on {} checked", pool.checked())
        }
        none if none.is_empty() => "none".to_owned(),
        some => some,
    };
    let style = match pool.findings.first().map(|worst| worst.status) {
        worst if worst == Some(Severity::Block) || !pool.old_kernel.is_empty() => BAD,
        worst if worst > Some(Severity::Waived) || !pool.stale_agent.is_empty() => WARN,
        _ => PLAIN,
    };
    (style, [pool.name.clone(), pool.nodes.to_string(), agents, modes_text([pool]), kernel, findings])
}

fn details(page: &mut Page, Check { title, answer, .. }: &Check, wide: bool) {
    if (answer.status == State::Ok && !wide) || (answer.groups.is_empty() && answer.advice.is_none()) {
        return;
    }
    page.gap();
    page.line(HEADING, title);
    for group in &answer.groups {
        page.line(PLAIN, format!("  {}:", group.what));
        let (shown, hidden) =
            group.items.split_at(group.items.len().min(if wide { usize::MAX } else { ITEMS_SHOWN }));
        match shown.join(", ") {
            line if line.len() <= LINE && !wide => page.line(PLAIN, format!("    {line}")),
            _ => shown.iter().for_each(|item| page.line(PLAIN, format!("    {item}"))),
        }
        if !hidden.is_empty() {
            page.line(PLAIN, format!("    and {} more: -o wide lists all", hidden.len()));
        }
    }
    answer.advice.into_iter().for_each(|advice| page.line(PLAIN, format!("  {advice}")));
}
