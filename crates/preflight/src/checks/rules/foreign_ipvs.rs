use proxyshift_kernel::ipvs::{Listener, VirtualServer};
use proxyshift_model::{Finding, Mode, counted};

use crate::Facts;

pub(super) fn check(facts: &Facts) -> Finding {
    if let Some(problem) = facts.assessment.snapshot.ipvs.problem() {
        return Finding::unknown(format!("IPVS could not be read: {problem}"));
    }
    let excluded = facts
        .proxy()
        .and_then(|proxy| proxy.stored.as_ref())
        .map_or(&[][..], |stored| &stored.config.exclude_cidrs);
    let address = |server: &VirtualServer| {
        if let Listener::Address(_, address) = server.listener { Some(address.ip()) } else { None }
    };
    let wiped = |server: &&VirtualServer| match facts.target {
        Mode::Iptables => false,
        Mode::Ipvs => {
            address(server).is_some_and(|address| !excluded.iter().any(|range| range.contains(&address)))
        }
        Mode::Nftables => true,
    };
    let foreign: Vec<_> = facts
        .assessment
        .virtual_servers()
        .filter(|(_, own)| !own)
        .map(|(server, _)| server)
        .filter(wiped)
        .collect();
    if foreign.is_empty() {
        return Finding::pass("kube-proxy's start would wipe nobody else's virtual servers");
    }
    let evidence = foreign.iter().map(|server| {
        let open: u32 =
            server.real_servers.iter().fold(0, |sum, real| sum.saturating_add(real.active_connections));
        format!(
            "{}: {}, {}",
            server.listener,
            counted(server.real_servers.len(), "real server"),
            counted(open as usize, "open connection")
        )
    });
    let servers = counted(foreign.len(), "virtual server");
    if facts.target == Mode::Ipvs {
        let own = foreign.iter().filter_map(|server| address(server)).map(ipnet::IpNet::from);
        let ranges: Vec<String> = ipnet::IpNet::aggregate(&excluded.iter().copied().chain(own).collect())
            .iter()
            .map(|range| format!("\"{range}\""))
            .collect();
        return Finding::block(format!("ipvs mode would delete {servers} of another program at every sync"))
            .evidence(evidence)
            .fix(format!("ipvs:\n  excludeCIDRs: [{}]", ranges.join(", ")));
    }
    let keep = foreign.iter().map(|server| match server.listener {
        Listener::Address(_, address) => format!("-e ' {address} '"),
        Listener::Mark(_, mark) => format!("-e '-f {mark} '"),
    });
    Finding::block(format!(
        "nftables mode wipes {servers} of another program at every start, whatever excludeCIDRs says"
    ))
    .evidence(evidence)
    .fix(format!(
        "ipvsadm -Sn | grep -F {} > /etc/ipvs.keep\n\
         # After every start of kube-proxy, unless their owner puts them back itself:\n\
         ipvsadm -R < /etc/ipvs.keep\n\
         # A handover puts them back at once: waive this finding when later starts are provided for.",
        keep.collect::<Vec<_>>().join(" ")
    ))
}
