//! One node's history, for people.

use proxyshift_model::{History, HistoryEntry, Phase, TimedStep};

use crate::{BAD, GOOD, PLAIN, Page, Style, WARN};

pub fn style(entry: &HistoryEntry) -> Style {
    match entry.phase {
        Phase::Succeeded => GOOD,
        Phase::Failed | Phase::RolledBack => BAD,
        _ => WARN,
    }
}

pub fn describe(page: &mut Page, history: &History) {
    if history.is_empty() {
        page.line(PLAIN, "No move or cleanup is on record.");
    }
    for (n, entry) in history.0.iter().enumerate() {
        if n > 0 {
            page.gap();
        }
        page.line(style(entry), format!("{:.0}  {}: {}", entry.started, entry.subject(), entry.outcome()));
        let facts = [
            ("Asked by", entry.asked_by.clone()),
            ("Waived", Vec::from_iter(entry.waived.iter().map(String::as_str)).join(", ")),
            ("Rehearsed", entry.rehearsed.map(|flows| flows.to_string()).unwrap_or_default()),
        ];
        let steps = entry
            .steps
            .iter()
            .map(TimedStep::describe)
            .zip(["Steps"].into_iter().chain(std::iter::repeat("")));
        let ending =
            [("Real traffic", entry.traffic.clone().unwrap_or_default()), ("Result", entry.message.clone())];
        for (name, text) in facts.into_iter().chain(steps.map(|(text, name)| (name, text))).chain(ending) {
            if !text.is_empty() {
                page.line(PLAIN, format!("  {name:<14}{text}"));
            }
        }
    }
}
