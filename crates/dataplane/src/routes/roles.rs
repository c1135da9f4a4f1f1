//! What a map does not say: which addresses are ClusterIPs, and which ports take health checks.

use std::{collections::BTreeSet, net::IpAddr};

use proxyshift_kernel::{
    ipset::Member,
    ruleset::{Rule, TableId, Test},
};
use proxyshift_model::Mode;

use crate::{Assessment, Plane, catalogue};

pub fn cluster_ips(assessment: &Assessment, plane: Plane) -> BTreeSet<IpAddr> {
    match plane.mode {
        Mode::Nftables => super::settings(assessment, plane).closed_addresses,
        Mode::Ipvs => members(assessment, plane, "CLUSTER-IP").filter_map(|member| member.address).collect(),
        Mode::Iptables => {
            let is_internal = |rule: &&Rule| {
                rule.action
                    .chain()
                    .is_some_and(|to| to.starts_with("KUBE-SVC-") || to.starts_with("KUBE-SVL-"))
            };
            let served = rules(assessment, plane.nat_table(), "KUBE-SERVICES").iter().filter(is_internal);
            let refused = rules(assessment, plane.filter_table(), "KUBE-SERVICES");
            let address = |test: &Test| if let Test::Destination(to) = test { Some(to.addr()) } else { None };
            served.chain(refused).flat_map(Rule::required).filter_map(address).collect()
        }
    }
}

/// nftables mode has no rule for them.
pub fn health_check_ports(assessment: &Assessment, plane: Plane) -> BTreeSet<u16> {
    match plane.mode {
        Mode::Nftables => BTreeSet::new(),
        Mode::Ipvs => {
            members(assessment, plane, "HEALTH-CHECK-NODE-PORT").filter_map(|member| member.port).collect()
        }
        Mode::Iptables => {
            let port = |test: &Test| match test {
                Test::DestinationPort(ranges) => ranges.first().map(|range| *range.start()),
                _ => None,
            };
            let accepts = rules(assessment, plane.filter_table(), "KUBE-NODEPORTS");
            accepts.iter().flat_map(Rule::required).filter_map(port).collect()
        }
    }
}

fn members<'a>(assessment: &'a Assessment, plane: Plane, role: &str) -> std::slice::Iter<'a, Member> {
    let set = assessment.snapshot.ipset(&catalogue::ipset_name(plane.family, role));
    set.map_or(&[][..], |set| set.members()).iter()
}

fn rules<'a>(assessment: &'a Assessment, table: TableId, chain: &str) -> &'a [Rule] {
    assessment.snapshot.table(&table).map_or(&[], |table| table.rules(chain))
}
