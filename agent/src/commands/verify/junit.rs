use std::time::Duration;

use proxyshift_model::{ProbeStatus, printable};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use proxyshift_driver::verification::{Verdict, Verification};

/// One case for each probe, and one for the verdict.
pub(super) fn render(found: &Verification) -> anyhow::Result<String> {
    let mut suite = TestSuite::new("verify");
    for probe in &found.probes {
        let status = match probe.status {
            ProbeStatus::Pass => TestCaseStatus::success(),
            ProbeStatus::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
            ProbeStatus::Skipped => TestCaseStatus::skipped(),
        };
        let mut case = case(&probe.name(), status, &probe.detail);
        case.set_time(Duration::from_secs_f64(probe.seconds));
        suite.add_test_case(case);
    }
    let verdict = match found.verdict {
        Verdict::Fine => TestCaseStatus::success(),
        Verdict::Wrong => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Unknown => TestCaseStatus::non_success(NonSuccessKind::Error),
    };
    suite.add_test_case(case("verdict", verdict, &found.message));
    Ok(Report::new("proxyshift").add_test_suite(suite).to_string()?)
}

fn case(name: &str, mut status: TestCaseStatus, seen: &str) -> TestCase {
    status.set_message(&*printable(seen));
    let mut case = TestCase::new(&*printable(name), status);
    case.set_classname("proxyshift.verify").set_system_out(&*printable(seen));
    case
}
