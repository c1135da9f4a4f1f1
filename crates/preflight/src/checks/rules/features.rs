use std::collections::BTreeSet;

use proxyshift_kernel::features::{Expression, Feature};
use proxyshift_model::{Family, Finding, printable};

use crate::{Facts, shell};

pub(super) fn check(facts: &Facts) -> Finding {
    let trial = match &facts.trial {
        Ok(trial) => trial,
        Err(problem) => return Finding::unknown(format!("no feature could be tried: {problem}")),
    };
    // Without it, load balancers' health checks fail for a moment, as they do in any restart.
    let (optional, required): (Vec<_>, Vec<_>) = trial
        .missing_for_standby
        .iter()
        .partition(|(feature, _)| matches!(feature, Feature::Nftables(_, Expression::Socket)));
    let parts = [
        lacking(
            Finding::block(format!("the kernel lacks what {} mode's rules use", facts.target)),
            trial.missing.iter(),
        ),
        lacking(
            Finding::warn(
                "the kernel lacks what a handover's standby uses, so only a plain restart can move this node",
            ),
            required.into_iter(),
        ),
        lacking(
            Finding::warn("a handover cannot answer health checks while kube-proxy restarts"),
            optional.into_iter(),
        ),
    ];
    Finding::combine(
        parts.into_iter().flatten(),
        &format!("all {} features that the move needs work", trial.tried),
    )
}

fn lacking<'a>(finding: Finding, missing: impl Iterator<Item = &'a (Feature, String)>) -> Option<Finding> {
    let (mut evidence, mut modules) = (Vec::new(), BTreeSet::new());
    for (feature, answer) in missing {
        let (what, module) = describe(feature);
        evidence.push(format!("{}: {answer}", printable(&what)));
        modules.insert(shell::word(&module));
    }
    let fix = format!(
        "modprobe -a {}\n# If a module does not exist, this node needs another kernel.",
        Vec::from_iter(modules).join(" ")
    );
    (!evidence.is_empty()).then(|| finding.evidence(evidence).fix(fix))
}

/// What it is, and the module that provides it.
fn describe(feature: &Feature) -> (String, String) {
    match feature {
        Feature::Nftables(family, expression) => {
            let suffix = if *family == Family::V4 { "ipv4" } else { "ipv6" };
            let (what, module) = match expression {
                Expression::NatChain => ("nat chains", "nft_chain_nat".to_owned()),
                Expression::Dnat => ("dnat", "nft_nat".to_owned()),
                Expression::Masquerade => ("masquerade", "nft_masq".to_owned()),
                Expression::Conntrack => ("ct", "nft_ct".to_owned()),
                Expression::Random => ("numgen", "nft_numgen".to_owned()),
                Expression::Fib => ("fib", format!("nft_fib_{suffix}")),
                Expression::Reject => ("reject before routing", format!("nft_reject_{suffix}")),
                Expression::VerdictMap => ("concatenated verdict maps", "nf_tables".to_owned()),
                Expression::TimeoutSet => ("sets with timeouts", "nf_tables".to_owned()),
                Expression::Ranges => ("concatenated ranges", "nf_tables".to_owned()),
                Expression::SourceHash => ("jhash", "nft_hash".to_owned()),
                Expression::Socket => ("socket", "nft_socket".to_owned()),
            };
            (format!("nftables {what} in {family}"), module)
        }
        Feature::Match(backend, family, name) => {
            (format!("{backend} match {name} in {family}"), format!("ipt_{name}"))
        }
        Feature::Target(backend, family, name) => {
            (format!("{backend} target {name} in {family}"), format!("ipt_{name}"))
        }
        Feature::IpvsScheduler(name) => (format!("IPVS with scheduler {name}"), format!("ip_vs_{name}")),
        Feature::IpSet(kind) => {
            (format!("ipsets of type {kind}"), format!("ip_set_{}", kind.replace(':', "_").replace(',', "")))
        }
        Feature::DummyLink => ("dummy links".to_owned(), "dummy".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Mode, Observation, Severity};

    use super::*;
    use crate::facts::Trial;

    #[test]
    fn only_what_kube_proxy_needs_blocks() {
        let lack = |expression| {
            vec![(Feature::Nftables(Family::V6, expression), "No such file or directory".to_owned())]
        };
        let judged = |trial| check(&Facts { trial, ..Facts::bare(Mode::Nftables, Observation::Absent) });
        let blocked = judged(Ok(Trial { missing: lack(Expression::Fib), ..Trial::default() }));
        assert_eq!(blocked.status, Severity::Block);
        assert!(blocked.fix.unwrap().starts_with("modprobe -a nft_fib_ipv6\n"));
        assert_eq!(
            judged(Ok(Trial { missing_for_standby: lack(Expression::Socket), ..Trial::default() })).status,
            Severity::Warn
        );
        assert_eq!(judged(Ok(Trial::default())).status, Severity::Pass);
        assert_eq!(judged(Err(proxyshift_kernel::Error::Malformed("an answer"))).status, Severity::Unknown);
    }
}
