//! IPVS takes Service traffic in through the input hook; the other modes forward it.
//! So a move from or to ipvs mode sends it through firewall chains that it has never met.

use proxyshift_dataplane::{
    catalogue,
    walk::{Packet, walk},
};
use proxyshift_kernel::ruleset::{ChainKind, CtStates, Hook, Rule, Table};
use proxyshift_model::{Family, Finding, Frontend, Mode, printable};

use crate::Facts;

/// So many NodePorts stand for all.
const MOST_NODE_PORTS: usize = 32;

/// A base chain that drops a packet, unless a rule that cannot be decided accepts it.
struct Obstacle<'a> {
    table: &'a Table,
    chain: &'a str,
    by: String,
    sure: bool,
}

pub(super) fn leaving(facts: &Facts) -> Vec<Finding> {
    let mut parts = Vec::new();
    for plane in
        facts.serving().into_iter().filter(|plane| plane.mode == Mode::Ipvs && facts.target != Mode::Ipvs)
    {
        let frontends = facts.assessment.frontends(plane);
        if frontends.is_empty() {
            continue;
        }
        let node_ports = frontends.iter().filter(|frontend| frontend.ip().is_none());
        let reached_now = node_ports.take(MOST_NODE_PORTS).any(|frontend| {
            obstacles(facts, Hook::Input, &arriving(frontend, plane.family))
                .iter()
                .all(|obstacle| !obstacle.sure)
        });
        let packets =
            Packet::forwarded_to_pods(&facts.assessment.snapshot, plane.family, facts.pod_networks());
        let found = packets.iter().flat_map(|packet| obstacles(facts, Hook::Forward, packet));
        // kube-proxy's own table is judged by what its accepts do.
        parts.extend(found.filter(|obstacle| obstacle.table.id != plane.filter_table()).map(|obstacle| {
            let summary = "Service traffic will be forwarded, which ipvs mode did not need, and a firewall";
            let fix = obstacle.accept("-m conntrack --ctstate DNAT", "ct status dnat");
            obstacle.finding(summary, reached_now, "connections from outside to pods").fix(fix)
        }));
    }
    parts
}

pub(super) fn entering(facts: &Facts) -> Vec<Finding> {
    let mut parts = Vec::new();
    for plane in
        facts.serving().into_iter().filter(|plane| plane.mode != Mode::Ipvs && facts.target == Mode::Ipvs)
    {
        let frontends = facts.assessment.frontends(plane);
        let (addresses, node_ports): (Vec<&Frontend>, Vec<_>) =
            frontends.iter().partition(|frontend| frontend.ip().is_some());
        for frontend in addresses.into_iter().take(1).chain(node_ports.into_iter().take(MOST_NODE_PORTS)) {
            for obstacle in obstacles(facts, Hook::Input, &arriving(frontend, plane.family)) {
                let summary = "ipvs mode takes Service traffic in as the node's own, and a firewall";
                let (protocol, port) = (frontend.protocol, frontend.port);
                let (first, last) = (port.min(30000), port.max(32767));
                let fix = match frontend.ip() {
                    Some(_) => "# Accept input to the Service range (kubectl get servicecidrs) and to load balancers' addresses.".into(),
                    None => obstacle.accept(
                        &format!("-p {protocol} --dport {first}:{last}"),
                        &format!("{protocol} dport {first}-{last}"),
                    ),
                };
                let what = if frontend.ip().is_some() { "Service addresses" } else { "NodePorts" };
                parts.push(obstacle.finding(summary, true, what).fix(fix));
            }
        }
    }
    parts
}

fn arriving(frontend: &Frontend, family: Family) -> Packet {
    Packet {
        destination: frontend.ip(),
        protocol: Some(frontend.protocol),
        port: Some(frontend.port),
        from_local: Some(false),
        to_local: Some(true),
        ..Packet::new(family, CtStates::NEW)
    }
}

fn obstacles<'a>(facts: &'a Facts, hook: Hook, packet: &Packet) -> Vec<Obstacle<'a>> {
    let snapshot = &facts.assessment.snapshot;
    let tables = snapshot
        .tables()
        .filter(|table| table.id.family.sees(packet.family) && !catalogue::is_nftables_table(&table.id));
    let mut found = Vec::new();
    for table in tables {
        let is_own = |chain: &str, rule: &Rule| catalogue::jump(&table.id, chain, rule).is_some();
        for (chain, _) in table.hooked().filter(|(_, base)| base.hook == hook && base.kind != ChainKind::Nat)
        {
            let fate = walk(snapshot, table, chain, packet, &is_own);
            if fate.dropped {
                let by = fate.end.map_or("its policy".to_owned(), |step| format!("`{}`", step.rule));
                found.push(Obstacle { table, chain, by, sure: !fate.may_be_accepted() });
            }
        }
    }
    found
}

impl Obstacle<'_> {
    fn finding(&self, summary: &str, works_now: bool, what: &str) -> Finding {
        let finding = match self.sure && works_now {
            true => Finding::block(format!("{summary} drops it")),
            false => Finding::warn(format!("{summary} may drop it")),
        };
        finding.evidence([format!(
            "{}, chain {}: {} takes {what}",
            self.table.id,
            printable(self.chain),
            self.by
        )])
    }

    /// A command that accepts what these tests pick, in the table's own language.
    fn accept(&self, iptables: &str, nft: &str) -> String {
        let (id, chain) = (&self.table.id, self.chain);
        // nft parses its arguments again, so no quoting makes an odd name safe.
        let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if !is_plain(&id.name) || !is_plain(chain) {
            format!("# Put `{nft} accept` first in {id}, chain {}.", printable(chain))
        } else if id.is_iptables() && matches!(chain, "INPUT" | "FORWARD") {
            format!("{} -t {} -I {chain} {iptables} -j ACCEPT", id.program(), id.name)
        } else {
            format!("nft insert rule {} {} {chain} {nft} accept", id.family, id.name)
        }
    }
}
