use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ruleset::TableId;
use proxyshift_model::{Backend, Family, Finding, Mode, printable};

use super::{quoted, shown};
use crate::{Facts, facts::host::cni::Network};

/// The part of `foreign-references` that lies in the CNI configuration.
pub(in crate::checks) fn references(facts: &Facts) -> Vec<Finding> {
    let judge = |network: &crate::facts::host::Read<Network>| match network {
        Ok(network) => reference(network, facts.target),
        Err(problem) => Some(Finding::unknown(problem)),
    };
    facts.host.networks.iter().filter_map(judge).collect()
}

fn reference(network: &Network, target: Mode) -> Option<Finding> {
    let nat = TableId::new(Backend::Nft, Family::V4, "nat");
    let chain = network.borrowed_chains.iter().find(|chain| catalogue::chain_goes(&nat, chain, target))?;
    let finding = match network.in_use {
        true => Finding::block(format!(
            "portmap jumps to a chain that {target} mode lacks, so the next pod with a hostPort would not start"
        )),
        false => Finding::warn(format!(
            "a CNI configuration that is not in use names a chain that {target} mode lacks"
        )),
    };
    let fix = format!(
        "# Let portmap set its own mark. If a DaemonSet writes this file, change its ConfigMap too.\n\
         sed -i --follow-symlinks -zE 's/\"externalSetMarkChain\"\\s*:\\s*\"[^\"]*\"/\"markMasqBit\": 13/gI' {}",
        quoted(&network.path)
    );
    Some(
        finding
            .evidence([format!("{}: externalSetMarkChain is {}", shown(&network.path), printable(chain))])
            .fix(fix),
    )
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Severity::*;

    use super::*;
    use crate::facts::host::tests::moving;

    #[test]
    fn only_the_configuration_in_use_blocks() {
        let borrows =
            "{\n\t\"plugins\": [{\"type\": \"portmap\", \"externalSetMarkChain\": \"KUBE-MARK-MASQ\"}]\r\n}";
        let plain = r#"{"type": "ptp"}"#;
        for (first, second, target, expected) in [
            (borrows, plain, Mode::Nftables, Some(Block)),
            (borrows, plain, Mode::Ipvs, None),
            (plain, borrows, Mode::Nftables, Some(Warn)),
            (r#"{"type": "multus-shim"}"#, borrows, Mode::Nftables, Some(Block)),
            (&borrows.replace("KUBE", "OWN"), plain, Mode::Nftables, None),
            (&borrows.replace("[{", "[{\"snat\": false, "), plain, Mode::Nftables, None),
            (&borrows[..30], plain, Mode::Nftables, Some(Unknown)),
            (plain, &borrows[..30], Mode::Nftables, None),
        ] {
            let files = [
                ("etc/cni/net.d/05.conflist.bak", borrows),
                ("etc/cni/net.d/10.conflist", first),
                ("etc/cni/net.d/20.conf", second),
            ];
            let found = references(&moving(Mode::Iptables, target, &files));
            assert_eq!(found.iter().map(|part| part.status).max(), expected, "{first} {second}");
        }
    }
}
