//! Reads what `iptables-save`, `nft list ruleset`, `ipset save` and `ipvsadm-save` write.

use std::{collections::BTreeSet, net::SocketAddr};

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ruleset::TableId;
use proxyshift_model::{Backend, Family};

use crate::facts::host::Read;

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

#[derive(Debug, Default)]
pub(crate) struct Saved {
    /// kube-proxy's iptables chains. Both families' count as IPv4's.
    pub chains: BTreeSet<(TableId, String)>,
    /// They are written in nft's words.
    pub as_nft: bool,
    /// It has the table of nftables mode.
    pub table: bool,
    pub ipsets: BTreeSet<String>,
    /// Anyone's. `None` stands for those that have no numeric address.
    pub virtual_servers: BTreeSet<Option<SocketAddr>>,
    /// Something else needs a chain or set of kube-proxy's, and would not load without it.
    pub is_borrowed: bool,
}

impl Saved {
    pub(super) fn from_lines(lines: impl Iterator<Item = Read<String>>) -> Read<Saved> {
        let (mut saved, mut table) = (Saved::default(), named(""));
        for line in lines {
            saved.take(&line?, &mut table);
        }
        Ok(saved)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chains.is_empty()
            && !self.table
            && self.ipsets.is_empty()
            && self.virtual_servers.is_empty()
            && !self.is_borrowed
    }

    fn take(&mut self, line: &str, table: &mut TableId) {
        // `iptables-save -c` puts counters first.
        let words = line.split(|c: char| c.is_whitespace() || c == '{').filter(|word| !word.is_empty());
        let words = Vec::from_iter(words.skip_while(|word| word.starts_with('[')));
        match words[..] {
            [first, ..] if first.starts_with('*') => *table = named(&first[1..]),
            [first, ..] if first.starts_with(':') => drop(self.chain(table, &first[1..])),
            ["-A", "-t" | "-u" | "-f" | "--sctp-service", address, ..] => {
                self.virtual_servers.insert(address.parse().ok());
            }
            ["-A" | "-I" | "-N", chain, ref rest @ ..] => {
                let borrows = |pair: &[&str]| match pair[0] {
                    // kube-proxy's own jumps, as `iptables-save` words them.
                    "-j" | "-g" if BUILT_IN.contains(&chain) && rest.ends_with(pair) => false,
                    "-j" | "-g" | "--jump" | "--goto" => catalogue::chain(table, pair[1]).is_some(),
                    option => option.ends_with("-set") && catalogue::ipset(pair[1]).is_some(),
                };
                if !self.chain(table, chain) {
                    self.is_borrowed |= rest.windows(2).any(borrows);
                }
            }
            ["create", set, ..] if catalogue::ipset(set).is_some() => {
                self.ipsets.insert(set.to_owned());
            }
            ["add", set, member, ..] if catalogue::ipset(member).is_some() => {
                self.is_borrowed |= catalogue::ipset(set).is_none();
            }
            ["table", "ip" | "ip6", name, ..] | ["add", "table", "ip" | "ip6", name, ..] => {
                self.table |= name == catalogue::NFTABLES_TABLE;
                *table = named(name);
            }
            ["table", ..] => *table = named(""),
            ["chain", name, ..] => self.as_nft |= self.chain(table, name),
            ["add", "chain", "ip" | "ip6", table, name, ..] => self.as_nft |= self.chain(&named(table), name),
            _ => {}
        }
    }

    /// Whether it is kube-proxy's.
    fn chain(&mut self, table: &TableId, name: &str) -> bool {
        let is_own = catalogue::chain(table, name).is_some();
        self.chains.extend(is_own.then(|| (table.clone(), name.to_owned())));
        is_own
    }
}

fn named(table: &str) -> TableId {
    TableId::new(Backend::Nft, Family::V4, table)
}
