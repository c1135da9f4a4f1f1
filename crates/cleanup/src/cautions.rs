//! Residue can still be doing work that the live mode does not. The preview says so.

use std::collections::BTreeSet;

use proxyshift_dataplane::{Assessment, Object, Plane, routes};
use proxyshift_model::{Family, Mode, ServiceMap, counted};

use crate::Plan;

pub(crate) fn find(assessment: &Assessment, plan: &Plan) -> Vec<String> {
    let mut cautions: Vec<String> = ipvs_connections(assessment, plan).into_iter().collect();
    let settings = |plane| routes::settings(assessment, plane);
    for old in plan.planes().into_iter().filter(|plane| assessment.programmed.contains(plane)) {
        let live = assessment.live.as_ref().and_then(|live| live.plane(old.family));
        let (before, after) = (settings(old), live.map(settings));
        let has_node_ports = |live| {
            assessment
                .frontends(live)
                .iter()
                .any(|frontend| frontend.ip().is_none() && plan.frontends.contains(frontend))
        };
        if old.mode != Mode::Ipvs && live.is_some_and(has_node_ports) {
            cautions
                .extend(after.as_ref().and_then(|after| node_ports(assessment, old.family, &before, after)));
        }
        cautions.extend(masquerading(plan, old, &before, after.as_ref()));
    }
    cautions
}

fn ipvs_connections(assessment: &Assessment, plan: &Plan) -> Option<String> {
    let going: BTreeSet<_> = plan.listeners().collect();
    let servers = assessment.snapshot.ipvs.items().iter().filter(|server| going.contains(&server.listener));
    let open: usize =
        servers.flat_map(|server| &server.real_servers).map(|real| real.active_connections as usize).sum();
    (open > 0).then(|| format!("the old virtual servers still carry {}", counted(open, "open connection")))
}

fn node_ports(
    assessment: &Assessment,
    family: Family,
    old: &ServiceMap,
    live: &ServiceMap,
) -> Option<String> {
    let lost = assessment.node_addresses().into_iter().filter(|&address| {
        Family::of(address) == family
            && old.node_port_addresses.include(address)
            && !live.node_port_addresses.include(address)
    });
    let lost: Vec<String> = lost.map(|address| address.to_string()).collect();
    (!lost.is_empty()).then(|| {
        format!(
            "only the old rules answer NodePorts on {} (see kube-proxy's nodePortAddresses)",
            lost.join(", ")
        )
    })
}

fn masquerading(plan: &Plan, plane: Plane, old: &ServiceMap, live: Option<&ServiceMap>) -> Option<String> {
    let marker = Object::Chain { table: plane.nat_table(), name: "KUBE-MARK-MASQ".to_owned() };
    let mark =
        old.masquerade_mark.filter(|&mark| live.and_then(|live| live.masquerade_mark) != Some(mark))?;
    (plan.keep.iter().any(|kept| kept.object == marker))
        .then(|| format!("only the old rules masquerade on mark {mark:#x}, which the kept {marker} sets"))
}
