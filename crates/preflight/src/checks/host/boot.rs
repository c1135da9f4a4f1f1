//! What the host's own configuration does at a boot or a reload.

use proxyshift_dataplane::catalogue::NFTABLES_TABLE;
use proxyshift_model::{Backend, Finding, Mode};

use super::{leaves, quoted, shown};
use crate::{Facts, facts::host::firewall::BootFirewall, shell};

const DROP_INS: &str = "/etc/systemd/system/nftables.service.d";

pub(super) fn flush_ruleset(facts: &Facts) -> Option<Finding> {
    let is_legacy = facts.proxy().and_then(|proxy| proxy.iptables_backend) == Some(Backend::Legacy);
    if facts.target != Mode::Nftables && is_legacy {
        return None;
    }
    let firewall = match &facts.host.firewall {
        Ok(firewall) => firewall,
        Err(problem) => return Some(Finding::unknown(problem)),
    };
    let lines =
        firewall.flushes.iter().map(|(path, line)| format!("{}, line {line}: flush ruleset", shown(path)));
    let commands =
        firewall.flushing_commands.iter().map(|key| format!("nftables.service: {key} runs flush ruleset"));
    let evidence: Vec<_> = lines.chain(commands).collect();
    let summary = "reloading the host's firewall runs `flush ruleset`, which takes every Service down until kube-proxy's next full sync";
    (!evidence.is_empty()).then(|| Finding::warn(summary).evidence(evidence).fix(flush_own_tables(firewall)))
}

fn flush_own_tables(firewall: &BootFirewall) -> String {
    let own = firewall.tables.iter().filter(|table| table.split(' ').nth(1) != Some(NFTABLES_TABLE));
    // Adding first makes the deletion succeed at boot too.
    let reset =
        own.map(|table| format!("add table {table}; delete table {table}")).collect::<Vec<_>>().join("; ");
    let mut fix = vec!["# Have the firewall remove only its own tables.".to_owned()];
    fix.extend(firewall.flushes.iter().map(|(path, line)| {
        format!("sed -i --follow-symlinks -E '{line}s/flush\\s+ruleset(\\s+ip6?)?/{reset}/' {}", quoted(path))
    }));
    if !firewall.flushing_commands.is_empty() {
        let mut settings = vec!["[Service]".to_owned()];
        for key in &firewall.flushing_commands {
            settings.push(format!("{key}="));
            match (*key, firewall.loaded.first()) {
                ("ExecReload", Some(file)) => {
                    settings.push(format!("{key}=nft '{reset}; include \"{}\"'", shown(file)))
                }
                _ if !reset.is_empty() => settings.push(format!("{key}=nft '{reset}'")),
                _ => {}
            }
        }
        let words = settings.iter().map(|line| shell::word(line)).collect::<Vec<_>>().join(" ");
        fix.push(format!("mkdir -p {DROP_INS}\nprintf '%s\\n' {words} > {DROP_INS}/own-tables.conf\nsystemctl daemon-reload"));
    }
    fix.join("\n")
}

pub(super) fn forwarding(facts: &Facts) -> Option<Finding> {
    const NAMES: [&str; 2] = ["net.ipv4.ip_forward", "net.ipv4.conf.all.forwarding"];
    if !leaves(facts, Mode::Ipvs) {
        return None;
    }
    match facts.host.boot_sysctls.as_ref()?.as_ref().map(|boot| boot.is_on(&NAMES) == Some(true)) {
        Ok(true) => None,
        Ok(false) => Some(
            Finding::warn("only ipvs mode turns ip_forward on, so it may be off after the next boot")
                .evidence(["sysctl.conf and sysctl.d do not leave net.ipv4.ip_forward at 1"])
                .fix("echo 'net.ipv4.ip_forward = 1' > /etc/sysctl.d/zz-ip-forward.conf"),
        ),
        Err(problem) => Some(Finding::unknown(problem)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::host::tests::moving;

    const FLUSH: (&str, &str) = ("etc/nftables.conf", "flush ruleset\r\ntable inet filter {\n}\n");
    const UNIT: (&str, &str) =
        ("lib/systemd/system/nftables.service", "ExecStart=/sbin/nft -f /etc/nftables.conf");
    const ENABLED: (&str, &str) = ("etc/systemd/system/sysinit.target.wants/nftables.service", "");

    #[test]
    fn only_a_flush_that_will_run_warns() {
        let file = |text| (FLUSH.0, text);
        let stops = (UNIT.0, "ExecStop=/sbin/nft flush ruleset");
        for (files, warns) in [
            (&[FLUSH, UNIT, ENABLED][..], true),
            (&[FLUSH, UNIT], false),
            (&[FLUSH, UNIT, ("run/systemd/units/invocation:nftables.service", "")], true),
            (&[FLUSH], true),
            (&[file("#!/usr/sbin/nft -f\rflush ruleset\r")], true),
            (&[file("# flush ruleset\nflush table inet filter\nflush ruleset bridge")], false),
            (&[file("table t { comment \"a; flush ruleset; b\"; }")], false),
            (
                &[
                    file("include \"/etc/n/*.nft\""),
                    ("etc/n/a.nft", "\tflush  ruleset ip; include \"nftables.conf\""),
                ],
                true,
            ),
            (&[file("include \"/etc/n/*.nft\""), ("etc/n/a.off", "flush ruleset")], false),
            (&[stops, ENABLED], true),
            (&[stops, ENABLED, ("etc/systemd/system/nftables.service.d/a.conf", "ExecStop=")], false),
        ] {
            assert_eq!(
                flush_ruleset(&moving(Mode::Iptables, Mode::Nftables, files)).is_some(),
                warns,
                "{files:?}"
            );
        }
    }

    #[test]
    fn forwarding_must_outlast_ipvs_mode() {
        let on = ("usr/lib/sysctl.d/50-k8s.conf", "-net/ipv4/ip_forward = 1\r\n");
        for (from, files, warns) in [
            (Mode::Ipvs, &[on][..], false),
            (Mode::Ipvs, &[("etc/sysctl.conf", "net.ipv4.ip_forward=1")], false),
            (Mode::Ipvs, &[("etc/sysctl.conf", "#net.ipv4.ip_forward=1")], true),
            (Mode::Ipvs, &[on, ("etc/sysctl.d/50-k8s.conf", "")], true),
            (Mode::Ipvs, &[on, ("etc/sysctl.d/60-cis.conf", "net.ipv4.ip_forward=0")], true),
            (Mode::Iptables, &[], false),
        ] {
            assert_eq!(forwarding(&moving(from, Mode::Nftables, files)).is_some(), warns, "{files:?}");
        }
    }
}
