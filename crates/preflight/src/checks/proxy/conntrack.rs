use proxyshift_dataplane::catalogue::NFACCT_INVALID_DROPS as INVALID_DROPS;
use proxyshift_kernel::{Source, conntrack::Statistics};
use proxyshift_model::{Finding, Mode, Release, Setting, counted};

use super::{configure, counter};
use crate::Facts;

const WARN_PERCENT: u64 = 75;
const BLOCK_PERCENT: u64 = 95;

pub(super) fn check(facts: &Facts) -> Finding {
    let table = match &facts.assessment.snapshot.conntrack {
        Source::Present(table) => table,
        Source::Absent => return Finding::pass("the kernel tracks no connections yet"),
        Source::Unreadable(problem) => {
            return Finding::unknown(format!("conntrack could not be read: {problem}"));
        }
    };
    let parts = headroom(facts, table).into_iter().chain(invalid_drop(facts, table));
    Finding::combine(parts, &format!("{} of {} entries are in use", table.entries, table.limit))
}

fn headroom(facts: &Facts, table: &Statistics) -> Option<Finding> {
    // A limit of 0 is no limit.
    let percent = (table.entries * 100).checked_div(table.limit)?;
    // Losing a race to insert counts as a drop too, and says nothing about room.
    let for_want_of_room = table.early_drop + table.drop.saturating_sub(table.insert_failed);
    let finding = match percent {
        BLOCK_PERCENT.. => {
            Finding::block(format!("the conntrack table is {percent}% full, so new connections are at risk"))
        }
        WARN_PERCENT.. => Finding::warn(format!("the conntrack table is {percent}% full")),
        _ if for_want_of_room > 0 => {
            Finding::warn("the conntrack table has overflowed since the node started")
        }
        _ => return None,
    };
    let limit = table.limit * 2;
    let mut fix = format!("sysctl -w net.netfilter.nf_conntrack_max={limit}");
    if facts.proxy().is_some() {
        fix += &format!(
            "\n# kube-proxy sets it at each start: give it conntrack.min: {limit}, or --conntrack-min={limit}."
        );
    }
    let evidence =
        format!("{} of {} entries; {for_want_of_room} dropped or evicted", table.entries, table.limit);
    Some(finding.evidence([evidence]).fix(fix))
}

/// Before 6.1 an out-of-window segment escapes NAT, and its receiver resets the connection.
fn invalid_drop(facts: &Facts, table: &Statistics) -> Option<Finding> {
    let proxy =
        facts.proxy().filter(|proxy| proxy.mode == Mode::Iptables && facts.target != Mode::Iptables)?;
    let is_liberal = facts.assessment.snapshot.sysctl("net.netfilter.nf_conntrack_tcp_be_liberal")
        == Some("1")
        || proxy.next_config().is_some_and(|next| next.tcp_be_liberal);
    let (packets, source) = match counter(facts, INVALID_DROPS) {
        Some(packets) => (packets, INVALID_DROPS),
        None => (table.invalid, "conntrack"),
    };
    if is_liberal || packets == 0 || facts.traffic.kernel >= Some(Release::new(6, 1, 0)) {
        return None;
    }
    Some(
        Finding::warn(format!(
            "{} mode does not drop INVALID packets, which on this kernel can reset long connections",
            facts.target
        ))
        .evidence([format!("{source} has counted {}", counted(packets as usize, "invalid packet"))])
        .fix(configure(proxy, &[Setting::new("conntrack.tcpBeLiberal", true)])),
    )
}
