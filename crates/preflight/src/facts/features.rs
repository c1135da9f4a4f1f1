//! What the target mode's rules need of the kernel, really tried.

use std::collections::BTreeSet;

use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{
    Error,
    features::{self, Expression, Feature},
};
use proxyshift_model::{Backend, Family, Mode, Observation};

#[derive(Debug, Default)]
pub(crate) struct Trial {
    pub tried: usize,
    /// What kube-proxy needs and the kernel refused, with its answer.
    pub missing: Vec<(Feature, String)>,
    /// The same, for what only a handover's standby needs.
    pub missing_for_standby: Vec<(Feature, String)>,
}

impl Trial {
    pub fn run(target: Mode, observation: &Observation, assessment: &Assessment) -> Result<Trial, Error> {
        let in_use =
            assessment.serving().into_iter().filter(|&plane| !assessment.frontends(plane).is_empty());
        let mut families: BTreeSet<Family> = in_use.map(|plane| plane.family).collect();
        if families.is_empty() {
            families.insert(Family::V4);
        }
        let proxy = observation.proxy();
        let backend = proxy.and_then(|proxy| proxy.iptables_backend).unwrap_or(Backend::Nft);
        let scheduler = proxy.and_then(|proxy| proxy.stored.as_ref()?.config.scheduler.clone());
        let needed = needed(target, &families, backend, scheduler);

        let standby = families.iter().flat_map(|&family| {
            STANDBY.iter().chain(&KUBE_PROXY).map(move |&used| Feature::Nftables(family, used))
        });
        let all: Vec<Feature> =
            needed.iter().cloned().chain(standby.filter(|feature| !needed.contains(feature))).collect();
        let refused = features::missing(&all)?;
        let answers = refused.into_iter().map(|(feature, error)| {
            (feature, error.errno().map_or(error.to_string(), |errno| errno.desc().to_owned()))
        });
        let (missing, missing_for_standby) = answers.partition(|(feature, _)| needed.contains(feature));
        Ok(Trial { tried: all.len(), missing, missing_for_standby })
    }
}

const KUBE_PROXY: [Expression; 9] = [
    Expression::NatChain,
    Expression::Dnat,
    Expression::Masquerade,
    Expression::Conntrack,
    Expression::Random,
    Expression::Fib,
    Expression::Reject,
    Expression::VerdictMap,
    Expression::TimeoutSet,
];

const STANDBY: [Expression; 3] = [Expression::SourceHash, Expression::Ranges, Expression::Socket];

fn needed(
    target: Mode,
    families: &BTreeSet<Family>,
    backend: Backend,
    scheduler: Option<String>,
) -> Vec<Feature> {
    let (matches, targets): (&[_], &[_]) = match target {
        Mode::Nftables => (&[], &[]),
        Mode::Iptables => (
            &["comment", "conntrack", "addrtype", "mark", "statistic", "recent"],
            &["DNAT", "MASQUERADE", "MARK", "REJECT"],
        ),
        Mode::Ipvs => {
            (&["comment", "conntrack", "addrtype", "mark", "set"], &["MASQUERADE", "MARK", "REJECT"])
        }
    };
    let mut needed = Vec::new();
    for &family in families {
        needed.extend(
            KUBE_PROXY
                .iter()
                .filter(|_| target == Mode::Nftables)
                .map(|&used| Feature::Nftables(family, used)),
        );
        needed.extend(matches.iter().map(|name| Feature::Match(backend, family, name)));
        needed.extend(targets.iter().map(|name| Feature::Target(backend, family, name)));
    }
    if target == Mode::Ipvs {
        needed.extend([
            Feature::IpvsScheduler(scheduler.unwrap_or_else(|| "rr".to_owned())),
            Feature::DummyLink,
        ]);
        needed.extend(
            ["hash:ip", "hash:ip,port", "hash:ip,port,ip", "hash:ip,port,net", "bitmap:port"]
                .map(Feature::IpSet),
        );
    }
    needed
}
