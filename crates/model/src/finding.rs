use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::{Mode, counted};

/// So many lines of evidence are shown; the rest are counted.
const MOST_EVIDENCE: usize = 12;

/// From the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Pass,
    Waived,
    Warn,
    Unknown,
    Block,
}

/// One check's answer for one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub id: String,
    pub status: Severity,
    pub summary: String,
    pub evidence: Vec<String>,
    /// Commands or configuration, ready to paste. Lines that only explain start with `#`.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ready,
    Blocked,
    Unknown,
    /// Something other than kube-proxy serves this node's Services.
    NotApplicable,
}

/// Whether a node can move to `target`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preflight {
    pub target: Mode,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
    /// The ids that were asked to be waived, whether or not they needed it.
    pub waived: BTreeSet<String>,
    /// `None` if no move was rehearsed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rehearsed: Option<FlowCount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowCount {
    pub tried: usize,
    pub changed: usize,
}

impl fmt::Display for FlowCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tried, {} changed", counted(self.tried, "flow"), self.changed)
    }
}

impl Severity {
    pub const ALL: [Severity; 5] =
        [Severity::Pass, Severity::Waived, Severity::Warn, Severity::Unknown, Severity::Block];

    pub fn as_str(self) -> &'static str {
        match self {
            Severity::Pass => "pass",
            Severity::Waived => "waived",
            Severity::Warn => "warn",
            Severity::Unknown => "unknown",
            Severity::Block => "block",
        }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Verdict::Ready => "ready",
            Verdict::Blocked => "blocked",
            Verdict::Unknown => "unknown",
            Verdict::NotApplicable => "not-applicable",
        })
    }
}

impl Finding {
    /// The id is filled in by whoever runs the check.
    pub fn new(status: Severity, summary: impl Into<String>) -> Finding {
        Finding { id: String::new(), status, summary: summary.into(), evidence: Vec::new(), fix: None }
    }

    pub fn pass(summary: impl Into<String>) -> Finding {
        Finding::new(Severity::Pass, summary)
    }

    /// It may break.
    pub fn warn(summary: impl Into<String>) -> Finding {
        Finding::new(Severity::Warn, summary)
    }

    /// It will break.
    pub fn block(summary: impl Into<String>) -> Finding {
        Finding::new(Severity::Block, summary)
    }

    /// Names what could not be read.
    pub fn unknown(summary: impl Into<String>) -> Finding {
        Finding::new(Severity::Unknown, summary)
    }

    pub fn evidence(mut self, lines: impl IntoIterator<Item = impl Into<String>>) -> Finding {
        let mut lines = lines.into_iter();
        self.evidence.extend(lines.by_ref().take(MOST_EVIDENCE).map(Into::into));
        if let more @ 1.. = lines.count() {
            self.evidence.push(format!("and {more} more"));
        }
        self
    }

    pub fn fix(self, fix: impl Into<String>) -> Finding {
        Finding { fix: Some(fix.into()).filter(|fix: &String| !fix.is_empty()), ..self }
    }

    /// Several matters under one id: the gravest decides, and each that is no pass is reported.
    pub fn combine(parts: impl IntoIterator<Item = Finding>, if_all_pass: &str) -> Finding {
        let (passed, mut raised): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|part| part.status == Severity::Pass);
        raised.sort_by_key(|part| std::cmp::Reverse(part.status));
        let Some(gravest) = raised.first() else {
            return Finding::pass(if_all_pass).evidence(passed.into_iter().flat_map(|part| part.evidence));
        };
        let distinct = |texts: Vec<&str>| {
            let mut seen = BTreeSet::new();
            texts.into_iter().filter(|text| seen.insert(*text)).map(str::to_owned).collect::<Vec<_>>()
        };
        let summary = distinct(raised.iter().map(|part| &*part.summary).collect()).join("; ");
        let fix = distinct(raised.iter().filter_map(|part| part.fix.as_deref()).collect()).join("\n");
        let evidence = distinct(raised.iter().flat_map(|part| &part.evidence).map(String::as_str).collect());
        Finding { evidence, ..Finding::new(gravest.status, summary).fix(fix) }
    }
}

impl Preflight {
    pub fn new(
        target: Mode,
        mut findings: Vec<Finding>,
        waived: BTreeSet<String>,
        applies: bool,
    ) -> Preflight {
        for finding in findings
            .iter_mut()
            .filter(|finding| finding.status != Severity::Pass && waived.contains(&finding.id))
        {
            finding.status = Severity::Waived;
        }
        let verdict = match findings.iter().map(|finding| finding.status).max() {
            _ if !applies => Verdict::NotApplicable,
            Some(Severity::Block) => Verdict::Blocked,
            Some(Severity::Unknown) => Verdict::Unknown,
            _ => Verdict::Ready,
        };
        Preflight { target, verdict, findings, waived, rehearsed: None }
    }

    pub fn with_status(&self, status: Severity) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(move |finding| finding.status == status)
    }

    /// The verdict and what decides it, in a sentence.
    pub fn headline(&self) -> String {
        let ids =
            |status| self.with_status(status).map(|finding| &*finding.id).collect::<Vec<_>>().join(", ");
        let target = self.target;
        let mut text = match self.verdict {
            Verdict::Ready => format!("Ready to move to {target} mode."),
            Verdict::Blocked => format!("Blocked from moving to {target} mode by {}.", ids(Severity::Block)),
            Verdict::Unknown => format!("Cannot tell whether this node can move to {target} mode."),
            Verdict::NotApplicable => {
                return "Not applicable: kube-proxy does not serve this node's Services.".to_owned();
            }
        };
        for (label, status) in [
            ("Could not check", Severity::Unknown),
            ("Warnings", Severity::Warn),
            ("Waived", Severity::Waived),
        ] {
            if self.with_status(status).next().is_some() {
                text += &format!(" {label}: {}.", ids(status));
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::{Severity::*, *};

    #[test]
    fn the_gravest_finding_that_is_not_waived_decides() {
        for (statuses, waived, expected) in [
            ([Pass, Warn], "", Verdict::Ready),
            ([Unknown, Warn], "", Verdict::Unknown),
            ([Unknown, Block], "", Verdict::Blocked),
            ([Unknown, Block], "b", Verdict::Unknown),
            ([Unknown, Block], "ab", Verdict::Ready),
        ] {
            let findings = statuses
                .into_iter()
                .zip(["a", "b"])
                .map(|(status, id)| Finding { id: id.into(), ..Finding::new(status, "") });
            let report = Preflight::new(
                Mode::Nftables,
                findings.collect(),
                waived.chars().map(String::from).collect(),
                true,
            );
            assert_eq!(report.verdict, expected, "{statuses:?} without {waived}");
        }
    }

    #[test]
    fn combined_findings_lead_with_the_gravest_and_repeat_nothing() {
        let parts = [
            Finding::warn("may").fix("x"),
            Finding::pass("fine").evidence(["e"]),
            Finding::block("will").fix("x"),
        ];
        assert_eq!(Finding::combine(parts, "all fine"), Finding::block("will; may").fix("x"));
        assert_eq!(Finding::combine([], "all fine"), Finding::pass("all fine"));
    }
}
