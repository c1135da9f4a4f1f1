//! Saved copies of kube-proxy's objects, which come back with nothing to update them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::Path,
};

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ipvs::Listener;
use proxyshift_model::{Finding, Mode, counted};

use super::{quoted, shown};
use crate::{Facts, facts::host::saved::Saved};

pub(super) fn check(facts: &Facts) -> Option<Finding> {
    let files = match &facts.host.saved {
        Ok(files) => files,
        Err(problem) => return Some(Finding::unknown(problem)),
    };
    let (target, own) = (facts.target, own_listeners(facts, files.iter().map(|(_, saved)| saved)));
    // One rule that names a missing chain or set fails a whole file, and leaves the host without a firewall.
    let is_borrowed = files.iter().any(|(_, saved)| saved.is_borrowed);
    let (mut evidence, mut fix) = (Vec::new(), Vec::new());
    // Rules go before the sets that they name.
    let (rules, rest): (Vec<_>, Vec<_>) = files.iter().partition(|(_, saved)| !saved.chains.is_empty());
    for (path, saved) in rules.into_iter().chain(rest) {
        let chains = saved.chains.iter().filter(|(table, name)| catalogue::chain_goes(table, name, target));
        let servers = saved.virtual_servers.iter().flatten().filter(|server| own.contains(server)).count();
        let stale = [
            (chains.count(), "chain"),
            (usize::from(saved.table && target != Mode::Nftables), "table"),
            (if target == Mode::Ipvs { 0 } else { saved.ipsets.len() }, "ipset"),
            (if target == Mode::Ipvs { 0 } else { servers }, "virtual server"),
        ];
        let stale = Vec::from_iter(
            stale.iter().filter(|(count, _)| *count > 0).map(|&(count, noun)| counted(count, noun)),
        );
        if stale.is_empty() {
            continue;
        }
        evidence.push(format!("{} has {} of kube-proxy's", shown(path), stale.join(" and ")));
        let by_hand = match saved {
            _ if saved.as_nft || saved.table => "its table or chains, and the jumps to them",
            _ if servers < saved.virtual_servers.len() => {
                "the virtual servers of Services, and keep the others"
            }
            _ if is_borrowed && servers == 0 => {
                "its chains and sets, and also the other saved rules that name them"
            }
            _ => {
                fix.push(removal(path, saved));
                continue;
            }
        };
        fix.push(format!("# From {}, remove by hand what is kube-proxy's: {by_hand}.", shown(path)));
    }
    let summary = format!(
        "a boot or a firewall reload would bring back saved rules of kube-proxy's, which {target} mode does not update"
    );
    (!evidence.is_empty()).then(|| {
        Finding::warn(summary)
            .evidence(evidence)
            .fix(format!("# This changes the files only. Do not reload them for it.\n{}", fix.join("\n")))
    })
}

/// A saved virtual server bears no name, so it is known by what kube-proxy serves now.
fn own_listeners<'a>(facts: &Facts, mut files: impl Iterator<Item = &'a Saved>) -> BTreeSet<SocketAddr> {
    if files.all(|saved| saved.virtual_servers.is_empty()) {
        return BTreeSet::new();
    }
    let assessment = &facts.assessment;
    let live = assessment.virtual_servers().filter_map(|(server, own)| match server.listener {
        Listener::Address(_, address) if own => Some(address),
        _ => None,
    });
    let frontends = facts.serving().into_iter().flat_map(|plane| assessment.frontends(plane));
    live.chain(frontends.filter_map(|frontend| Some(SocketAddr::new(frontend.ip()?, frontend.port))))
        .collect()
}

/// Names only what the catalogue knows, table by table, so no text of the file reaches the command.
fn removal(path: &Path, saved: &Saved) -> String {
    let mut by_table = BTreeMap::<&str, BTreeSet<String>>::new();
    for (table, name) in &saved.chains {
        let hashed = name.rsplit_once('-').filter(|_| catalogue::is_per_service(table, name));
        let pattern = hashed.map_or(name.clone(), |(kind, _)| format!("{kind}-[A-Z2-7]{{16}}"));
        by_table.entry(&table.name).or_default().insert(pattern);
    }
    let either = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join("|");
    let mut scripts = Vec::from_iter(by_table.iter().map(|(table, names)| {
        let names = either(names);
        format!(
            r"/^\s*\*{table}/,/^\s*COMMIT/{{/^\s*(:|(\[[0-9:]+\]\s*)?-[AIN]\s+)({names})(\s|$)|\s-[jg]\s+({names})\s*$/d}}"
        )
    }));
    if !saved.ipsets.is_empty() {
        scripts.push(format!(r"/^(create|add|flush) ({})(\s|$)/d", either(&saved.ipsets)));
    }
    if !saved.virtual_servers.is_empty() {
        scripts.push("/^-[Aa] (-[tu]|--sctp-service) /d".to_owned());
    }
    format!("sed -i --follow-symlinks -E -e '{}' {}", scripts.join("' -e '"), quoted(path))
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Mode::*;

    use super::*;
    use crate::facts::host::tests::moving;

    const RULES: &str = "*nat\r\n:KUBE-SERVICES - [0:0]\r\n[1:2] -A OUTPUT -j KUBE-SERVICES\r\nCOMMIT\r\n";
    const V4: (&str, &str) = ("etc/iptables/rules.v4", RULES);
    const UNIT: (&str, &str) = ("lib/systemd/system/netfilter-persistent.service", "");
    const SETS: (&str, &str) = ("etc/sysconfig/ipset.d/a.set", "create KUBE-6-CLUSTER-IP hash:ip,port");

    #[test]
    fn only_what_is_loaded_and_would_go_stale_warns() {
        let own = ("etc/fw", RULES);
        let nft = |text| [("etc/nftables.conf", "include \"n/*\""), ("etc/n/a", text)];
        let large = format!("{}{RULES}", "# padding\n".repeat(200_000));
        for (to, files, expected) in [
            (Nftables, &[V4][..], "sed"),
            (Iptables, &[V4], ""),
            (Nftables, &[V4, UNIT], ""),
            (Nftables, &[V4, UNIT, ("etc/systemd/system/a.wants/netfilter-persistent.service", "")], "sed"),
            (Nftables, &[("etc/sysconfig/ip6tables", &large)], "sed"),
            (Nftables, &[(V4.0, "*filter\n:KUBE-FIREWALL -\n:KUBE-ROUTER-INPUT -\n# :KUBE-FORWARD -")], ""),
            (Nftables, &[own], ""),
            (Nftables, &[own, ("etc/rc.local", "/sbin/iptables-restore </etc/fw")], "sed"),
            (Nftables, &[own, ("etc/rc.local", "# iptables-restore /etc/fw\niptables-save >/etc/fw")], ""),
            (
                Nftables,
                &[own, ("etc/systemd/system/a.wants/fw.service", "ExecStart=ip6tables-restore /etc/fw")],
                "sed",
            ),
            (Nftables, &[(V4.0, "*nat\n:KUBE-MARK-MASQ -\n-A CNI-DN-1 -j KUBE-MARK-MASQ")], "# From"),
            (Iptables, &[SETS], "sed"),
            (Ipvs, &[SETS], ""),
            (
                Nftables,
                &[SETS, (V4.0, "*filter\n-A INPUT -m set --match-set KUBE-6-CLUSTER-IP dst -j LOG")],
                "# From",
            ),
            (Nftables, &nft("table ip6 nat {\n\tchain KUBE-SERVICES {\n\t}\n}"), "# From"),
            (Nftables, &nft("table inet nat {\n\tchain KUBE-SERVICES {\n\t}\n}"), ""),
            (Iptables, &nft("table ip kube-proxy {\n}"), "# From"),
            (Nftables, &[("etc/ipvsadm.rules", "-A -t 192.0.2.1:80 -s rr")], ""),
        ] {
            let fix = check(&moving(Iptables, to, files)).and_then(|found| found.fix).unwrap_or_default();
            let last = fix.lines().last().unwrap_or_default();
            assert!(
                last.starts_with(expected) && last.is_empty() == expected.is_empty(),
                "{:?}: {fix}",
                files.last()
            );
        }
    }
}
