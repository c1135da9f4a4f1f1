//! The counts that a Node's annotations hold as sentences. Those are a stored format, written and read here.

use std::fmt;

use crate::{Parity, ProbeResult, ProbeStatus};

const IDENTICAL: &str = "frontends identical";
const DIFFERENCES: [&str; 4] =
    ["differ as the modes do", "changed meanwhile", "changed, with no API to confirm it", "wrong"];

/// `9 passed, 1 failed, 2 skipped`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProbeTally {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl ProbeTally {
    pub fn of(results: &[ProbeResult]) -> ProbeTally {
        let [passed, failed, skipped] = [ProbeStatus::Pass, ProbeStatus::Fail, ProbeStatus::Skipped]
            .map(|status| results.iter().filter(|result| result.status == status).count());
        ProbeTally { passed, failed, skipped }
    }

    pub fn read(text: &str) -> ProbeTally {
        let [passed, failed, skipped] =
            ["passed", "failed", "skipped"].map(|what| count(text, what).unwrap_or(0));
        ProbeTally { passed, failed, skipped }
    }

    pub fn has_run(self) -> bool {
        self.passed > 0 || self.failed > 0
    }
}

impl Parity {
    /// The counts in `6 of 7 frontends identical, 1 wrong`.
    pub fn read(text: &str) -> Option<Parity> {
        let (identical, frontends) = (text.split_once(" of ")?.0.parse().ok()?, count(text, IDENTICAL)?);
        let [expected, changed_meanwhile, unconfirmed, wrong] =
            DIFFERENCES.map(|what| count(text, what).unwrap_or(0));
        Some(Parity {
            frontends,
            identical,
            expected,
            changed_meanwhile,
            unconfirmed,
            wrong,
            ..Parity::default()
        })
    }
}

/// The number before `what`.
fn count(text: &str, what: &str) -> Option<usize> {
    text.split_once(what)?.0.split_whitespace().next_back()?.parse().ok()
}

impl fmt::Display for ProbeTally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

impl fmt::Display for Parity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {IDENTICAL}", self.identical, self.frontends)?;
        let counts = [self.expected, self.changed_meanwhile, self.unconfirmed, self.wrong];
        let mut others = counts.into_iter().zip(DIFFERENCES).filter(|(count, _)| *count > 0);
        others.try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_sentences_read_and_write() {
        let text = "5 of 15 frontends identical, 1 differ as the modes do, 2 changed meanwhile, \
            3 changed, with no API to confirm it, 4 wrong";
        let all = Parity {
            frontends: 15,
            identical: 5,
            expected: 1,
            changed_meanwhile: 2,
            unconfirmed: 3,
            wrong: 4,
            ..Parity::default()
        };
        assert_eq!((Parity::read(text), &*all.to_string()), (Some(all.clone()), text));
        let same = Parity { frontends: 7, identical: 7, ..Parity::default() };
        assert_eq!(Parity::read("7 of 7 frontends identical"), Some(same));
        assert_eq!(Parity::read("7 of many frontends identical"), None);

        let (text, probes) =
            ("9 passed, 1 failed, 2 skipped", ProbeTally { passed: 9, failed: 1, skipped: 2 });
        assert_eq!((ProbeTally::read(text), &*probes.to_string()), (probes, text));
        assert!(!ProbeTally::read("").has_run());
    }
}
