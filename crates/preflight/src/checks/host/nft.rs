//! The programs that kube-proxy writes its rules with, and versions of `nft` that crash each other.

use proxyshift_dataplane::catalogue;
use proxyshift_model::{Finding, Mode, printable};

use super::{Home, home, leaves, notice, shown};
use crate::{
    Facts,
    facts::host::programs::{Nft, Surroundings, Version},
};

const OLDEST: Version = Version([1, 0, 1, 0]);

pub(super) fn check(facts: &Facts) -> Finding {
    let mut parts = Vec::new();
    let mut summary = "no kube-proxy is running, so only the host's programs were judged".to_owned();
    let mut own = None;
    match &facts.host.surroundings {
        None => {}
        Some(Err(problem)) => parts.push(Finding::unknown(problem)),
        Some(Ok(surroundings)) => {
            summary = format!("kube-proxy has the programs that {} mode runs", facts.target);
            parts.extend(own_nft(facts, &surroundings.nft));
            parts.extend(other_programs(facts, surroundings));
            if let Nft::Works(_, version) = surroundings.nft {
                own = Some(version);
            }
        }
    }
    if facts.target == Mode::Nftables {
        parts.push(host_nft(facts, own));
        parts.extend(own.filter(|&own| crashes_on_typed_keys(own)).and_then(|own| crash(facts, own)));
    }
    Finding::combine(parts, &summary)
}

fn own_nft(facts: &Facts, nft: &Nft) -> Option<Finding> {
    let is_target = facts.target == Mode::Nftables;
    if !is_target && !leaves(facts, Mode::Nftables) {
        return None;
    }
    let evidence = match nft {
        Nft::Works(path, version) => {
            let evidence = format!("kube-proxy's nft is {version}, at {}", shown(path));
            if *version >= OLDEST {
                return Some(Finding::pass("").evidence([evidence]));
            }
            evidence
        }
        Nft::Absent => "there is no nft on kube-proxy's PATH".to_owned(),
        Nft::Fails(how) => how.clone(),
        Nft::Untried(why) => {
            return Some(Finding::unknown(format!("kube-proxy's nft could not be tried: {why}")));
        }
    };
    let finding = match is_target {
        true => Finding::block(
            "kube-proxy has no working nft 1.0.1 or later: it would delete its rules and then fail to start",
        )
        .fix(install(facts, "nftables")),
        false => Finding::warn(
            "kube-proxy has no working nft, so its nftables tables would stay and keep catching traffic",
        )
        .fix("# `proxyshift migrate` removes them. After a plain restart:\nproxyshift cleanup --apply"),
    };
    Some(finding.evidence([evidence]))
}

fn other_programs(facts: &Facts, surroundings: &Surroundings) -> Option<Finding> {
    let lacked_by = |mode| {
        let is_used =
            move |program: &&str| mode == Mode::Ipvs || mode == Mode::Iptables && *program != "ipset";
        surroundings.lacks.iter().copied().filter(is_used).collect::<Vec<_>>().join(", ")
    };
    let (target, fix) = (facts.target, install(facts, "iptables ipset"));
    let lacked = lacked_by(target);
    if !lacked.is_empty() {
        return Some(
            Finding::block(format!("{target} mode runs {lacked}, which kube-proxy's PATH lacks")).fix(fix),
        );
    }
    let now = facts.observation.running_mode()?;
    let lacked = lacked_by(now);
    (!lacked.is_empty()).then(|| {
        Finding::warn(format!("kube-proxy's PATH lacks {lacked}, so there is no way back to {now} mode"))
            .fix(fix)
    })
}

fn install(facts: &Facts, packages: &str) -> String {
    let image = facts
        .proxy()
        .and_then(|proxy| proxy.release)
        .map(|release| format!("registry.k8s.io/kube-proxy:v{release}"));
    match (home(facts), image) {
        (Home::DaemonSet, Some(image)) => format!(
            "# The upstream image has it. This restarts kube-proxy on every node:\n\
             kubectl -n kube-system set image daemonset/kube-proxy kube-proxy={image}"
        ),
        (Home::Rke2, Some(image)) => {
            format!(
                "# The upstream image has it. In /etc/rancher/rke2/config.yaml, and then restart RKE2:\nkube-proxy-image: {image}"
            )
        }
        (Home::StaticPod(path), Some(image)) => {
            format!(
                "# The upstream image has it. In {}, or whatever writes that:\nimage: {image}",
                shown(path)
            )
        }
        _ => format!(
            "# It must be on kube-proxy's PATH, ahead of any other.\napt-get install {packages} || dnf install {packages}"
        ),
    }
}

fn host_nft(facts: &Facts, own: Option<Version>) -> Finding {
    let (path, host) = match &facts.host.nft {
        Nft::Absent => return Finding::pass("").evidence(["the host has no nft, and needs none"]),
        Nft::Fails(how) => {
            return Finding::pass("")
                .evidence([format!("the host needs no nft, and its own does not work: {how}")]);
        }
        Nft::Untried(why) => {
            return Finding::warn("the host's nft could not be compared with kube-proxy's").evidence([why]);
        }
        Nft::Works(path, version) => (path, *version),
    };
    let crashes = |reader, writer| writes_typed_keys(writer) && crashes_on_typed_keys(reader);
    let finding = match own {
        _ if host < OLDEST || own.is_some_and(|own| crashes(host, own)) => Finding::warn(
            "the host's nft may crash on the sets that kube-proxy writes, and with it the host's firewall",
        )
        .fix("apt-get install --only-upgrade nftables || dnf upgrade nftables"),
        // Sets that are there already are judged apart. More are to be expected only from a firewall.
        Some(own)
            if crashes(own, host)
                && facts.host.firewall.as_ref().is_ok_and(|firewall| firewall.tables.is_empty()) =>
        {
            notice(
                "kube-proxy's nft would crash on a set made with the host's newer nft, which loads no firewall",
            )
        }
        Some(own) if crashes(own, host) => {
            Finding::warn("kube-proxy's nft may crash on sets that the host's newer nft makes")
                .fix(NEWER_IMAGE)
        }
        _ => return Finding::pass("").evidence([format!("the host's nft is {host}, at {}", shown(path))]),
    };
    finding
        .evidence([format!("the host's nft is {host}")])
        .evidence(own.map(|own| format!("kube-proxy's nft is {own}")))
}

const NEWER_IMAGE: &str =
    "# Run a kube-proxy whose nft is 1.0.6.1, or 1.1.2 or later. The upstream image has one from 1.37.";

fn writes_typed_keys(version: Version) -> bool {
    version >= Version([1, 1, 2, 0]) || (Version([1, 0, 6, 1])..Version([1, 0, 7, 0])).contains(&version)
}

fn crashes_on_typed_keys(version: Version) -> bool {
    !writes_typed_keys(version)
}

/// Whether kube-proxy's own nft is known to read what the newest ones write.
pub(in crate::checks) fn reads_newer_sets(facts: &Facts) -> bool {
    matches!(&facts.host.surroundings, Some(Ok(Surroundings { nft: Nft::Works(_, own), .. })) if !crashes_on_typed_keys(*own))
}

/// Other programs' sets that only the newest ones read.
pub(in crate::checks) fn newer_sets(facts: &Facts) -> Vec<String> {
    let tables = facts.assessment.snapshot.tables().filter(|table| !catalogue::is_nftables_table(&table.id));
    let sets = tables.flat_map(|table| {
        let newer = table.sets.iter().filter(|(_, set)| has_typed_key(&set.userdata));
        newer.map(|(name, _)| format!("{}: set {}", table.id, printable(name)))
    });
    sets.collect()
}

fn crash(facts: &Facts, own: Version) -> Option<Finding> {
    let sets = newer_sets(facts);
    // nft reads every table's sets before it writes a rule, so kube-proxy's release does not matter.
    let finding =
        Finding::block(format!("a newer nft made sets that crash kube-proxy's {own} at every sync"));
    (!sets.is_empty()).then(|| finding.evidence(sets).fix(NEWER_IMAGE))
}

/// The type, length, value records of libnftnl's user data.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let ([kind, length], rest) = bytes.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(usize::from(*length))?;
        bytes = rest;
        Some((*kind, value))
    })
}

/// A newer nft describes a set's `type` as a constant expression, which an older one has no reader for.
fn has_typed_key(userdata: &[u8]) -> bool {
    const KEY_AND_VALUE: [u8; 2] = [3, 4];
    records(userdata).any(|(kind, expression)| KEY_AND_VALUE.contains(&kind) && is_constant(expression))
}

/// Inside a concatenation, a constant does no harm.
fn is_constant(expression: &[u8]) -> bool {
    const KIND: u8 = 0;
    const CONSTANT: u32 = 4;
    records(expression).any(|(record, value)| record == KIND && value == CONSTANT.to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::{
        Source,
        ruleset::{Set, Table, TableFamily, TableId},
    };
    use proxyshift_model::{Backend, Observation, Severity::*};

    use super::*;
    use crate::facts::host::tests::running;

    fn nft(version: &str) -> Nft {
        Version::parse(&format!("nftables v{version} (Name #5)"))
            .map_or(Nft::Absent, |found| Nft::Works("/sbin/nft".into(), found))
    }

    fn node(from: Mode, to: Mode, own: &str, lacks: &[&'static str]) -> Facts {
        let mut facts = Facts::bare(to, running(from, "1.34.3"));
        facts.host.surroundings =
            Some(Ok(Surroundings { nft: nft(own), lacks: lacks.into(), ..Default::default() }));
        facts
    }

    #[test]
    fn pairs_of_versions() {
        for (own, host, expected) in [
            ("1.0.1", "", Pass),
            ("1.0.0", "", Block),
            ("", "1.0.6", Block),
            ("1.0.6", "1.1.1", Pass),
            ("1.0.6", "1.1.2", Warn),
            ("1.0.6", "0.9.8", Warn),
            ("1.0.6.1", "1.1.3", Pass),
            ("1.0.6.1", "1.0.9", Warn),
        ] {
            let mut facts = node(Mode::Iptables, Mode::Nftables, own, &[]);
            facts.host.nft = nft(host);
            assert!(host != "1.1.2" || check(&facts).status == Pass, "no firewall makes sets");
            facts.host.firewall.as_mut().unwrap().tables.insert("inet filter".into());
            assert_eq!(check(&facts).status, expected, "{own} beside {host}");
        }
        assert_eq!(check(&Facts::bare(Mode::Nftables, Observation::Absent)).status, Pass);
    }

    #[test]
    fn the_way_back_needs_its_own_programs() {
        for (from, to, own, lacks, expected) in [
            (Mode::Nftables, Mode::Iptables, "1.0.6", "ipset", Pass),
            (Mode::Nftables, Mode::Iptables, "", "ipset", Warn),
            (Mode::Nftables, Mode::Ipvs, "1.0.6", "ipset", Block),
            (Mode::Ipvs, Mode::Iptables, "", "iptables-restore", Block),
            (Mode::Nftables, Mode::Nftables, "1.0.6", "iptables", Pass),
        ] {
            assert_eq!(check(&node(from, to, own, &[lacks])).status, expected, "{from} to {to}");
        }
    }

    #[test]
    fn a_newer_nfts_sets_block_an_older_reader() {
        let record = |kind: u8, value: &[u8]| [&[kind, value.len() as u8], value].concat();
        let expression = |kind: u32, data: &[u8]| [record(0, &kind.to_ne_bytes()), record(1, data)].concat();
        let (constant, payload) = (expression(4, &[]), expression(7, &[]));
        for (key, own, expected) in [
            (constant.clone(), "1.0.6", Block),
            (expression(13, &record(0, &constant)), "1.0.6", Pass),
            (payload, "1.0.6", Pass),
            (constant[..4].to_vec(), "1.0.6", Pass),
            (constant, "1.1.3", Pass),
        ] {
            let mut table = Table::new(TableId::new(Backend::Nft, TableFamily::Inet, "other"));
            table.sets.insert("s".into(), Set { userdata: record(3, &key), ..Set::default() });
            let mut facts = node(Mode::Iptables, Mode::Nftables, own, &[]);
            facts.observation = running(Mode::Iptables, "1.36.0");
            facts.assessment.snapshot.nftables = Source::Present(vec![table]);
            assert_eq!(reads_newer_sets(&facts), own == "1.1.3");
            assert_eq!(check(&facts).status, expected, "{key:?}");
        }
    }
}
