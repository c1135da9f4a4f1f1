//! What earlier switches left behind.

use std::collections::BTreeSet;

use proxyshift_dataplane::{Object, Owned};
use proxyshift_model::{Backend, Finding, counted};

use crate::Facts;

const CLEANUP: &str = "proxyshift cleanup --apply";

pub(super) fn backend_split(facts: &Facts) -> Finding {
    let chains = facts.assessment.owned.iter().filter(|owned| matches!(owned.object, Object::Chain { .. }));
    let in_backend = |backend| {
        chains.clone().filter(move |owned| owned.object.table().is_some_and(|table| table.backend == backend))
    };
    let counts = [Backend::Legacy, Backend::Nft].map(|backend| (backend, in_backend(backend).count()));
    if counts.iter().any(|(_, count)| *count == 0) {
        return Finding::pass("kube-proxy's chains are not split between iptables backends");
    }
    let hooked: BTreeSet<Backend> = facts
        .assessment
        .programmed
        .iter()
        .filter(|plane| plane.nat_table().is_iptables())
        .map(|plane| plane.backend)
        .collect();
    let written = facts
        .assessment
        .live
        .as_ref()
        .and_then(|live| live.backend)
        .filter(|_| facts.observation.running_mode() != Some(proxyshift_model::Mode::Nftables));
    let evidence = counts.map(|(backend, count)| {
        let state = if Some(backend) == written {
            "written by kube-proxy"
        } else if hooked.contains(&backend) {
            "hooked"
        } else {
            "not hooked"
        };
        format!("{backend}: {}, {state}", counted(count, "chain"))
    });
    Finding::warn("kube-proxy's chains are in both iptables backends, and its own cleanup sees only one")
        .evidence(evidence)
        .fix(CLEANUP)
}

pub(super) fn residue(facts: &Facts) -> Finding {
    let assessment = &facts.assessment;
    let counts = assessment.residue_counts();
    let evidence = counts.iter().map(|count| {
        format!(
            "{} mode: {}, {} catching packets",
            count.mode,
            counted(count.objects, count.kind.noun()),
            count.catching
        )
    });
    match (
        assessment.residue().count(),
        assessment.residue().filter(|Owned { catching, .. }| *catching).count(),
    ) {
        (0, _) if assessment.programmed_modes().len() > 1 => {
            let modes: Vec<String> = assessment.programmed_modes().iter().map(ToString::to_string).collect();
            Finding::warn(format!(
                "rules of {} modes are hooked, and no synced kube-proxy shows which are in use",
                modes.join(" and ")
            ))
            .fix("proxyshift inspect")
        }
        (0, _) => Finding::pass("no earlier mode has left anything"),
        (total, 0) => {
            Finding::warn(format!("an earlier mode has left {}, all inert", counted(total, "object")))
                .evidence(evidence)
                .fix(CLEANUP)
        }
        (total, catching) => Finding::warn(format!(
            "an earlier mode has left {}, {catching} still catching packets",
            counted(total, "object")
        ))
        .evidence(evidence)
        .fix(CLEANUP),
    }
}
