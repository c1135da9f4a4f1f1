//! Saving and replaying on the real kernel, where a command cannot be stopped between its reading and its backup.

use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use super::{Batch, Connection, Place, Replay, read_all};
use crate::{
    Archive, Scope,
    ruleset::{Table, TableId},
};

const TABLE: &str = "table ip t {
    counter twin { }
    quota twin { over 1 mbytes; }
    set spare { type ipv4_addr; elements = { 10.0.0.1 }; }
    chain ports { tcp dport { 80, 443 } accept; }
    chain spare { }
}";

struct NamesOnly;

impl Scope for NamesOnly {
    fn wants_rules(&self, _: &TableId, _: &str) -> bool {
        false
    }

    fn wants_elements(&self, _: &TableId, _: &str) -> bool {
        false
    }

    fn wants_members(&self, _: &str) -> bool {
        false
    }
}

struct EmptyKernel;

impl Replay for EmptyKernel {
    fn table(&self, _: &TableId) -> Option<&Table> {
        None
    }

    fn place(&self, _: &TableId, _: &str, _: u64) -> Option<Place> {
        None
    }

    fn ipset_index(&self, _: u16) -> Option<u16> {
        None
    }
}

fn nft(script: &str) -> String {
    let output = Command::new("nft").arg(script).output().expect("nft is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Moves this thread to a new network namespace that holds only `TABLE`.
fn fresh_table() -> (Connection, Table) {
    unshare(CloneFlags::CLONE_NEWNET).expect("the test runs as root");
    nft(&format!("{TABLE}\n"));
    let mut connection = Connection::open().unwrap();
    let table = read_all(&mut connection, &NamesOnly).unwrap().remove(0);
    (connection, table)
}

#[test]
#[ignore = "needs root"]
fn what_was_saved_is_not_trusted_if_it_lacks_a_wanted_chain_or_set() {
    for (since_the_reading, only_chain, trusted) in [
        ("add chain ip t later", None, true),
        ("delete chain ip t spare", None, false),
        ("delete set ip t spare", None, false),
        ("delete chain ip t spare", Some("spare"), false),
        ("delete chain ip t spare", Some("ports"), true),
        ("delete set ip t spare", Some("ports"), true),
    ] {
        let (mut connection, table) = fresh_table();
        nft(since_the_reading);
        match only_chain {
            None => Archive::default().add_table(&mut connection, &table).unwrap(),
            Some(chain) => Archive::default().add_chains(&mut connection, &table, &[chain]).unwrap(),
        }
        assert_eq!(connection.is_settled(), trusted, "{since_the_reading}, saving {only_chain:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_table_comes_back_whole_with_objects_that_share_a_name() {
    let (mut connection, table) = fresh_table();
    let (before, mut archive, mut batch) = (nft("list ruleset"), Archive::default(), Batch::default());
    archive.add_table(&mut connection, &table).unwrap();
    nft("delete table ip t");
    archive.replay_nftables(&mut batch, &EmptyKernel).unwrap();
    connection.commit(&mut batch.seal(), None).unwrap();
    assert_eq!(nft("list ruleset"), before);
}
