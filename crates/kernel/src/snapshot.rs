use std::{collections::BTreeMap, path::Path};

use nix::errno::Errno;
use proxyshift_model::Backend;

use crate::{
    Error, Scope, Source,
    conntrack::{self, Statistics},
    ipset::{self, IpSet},
    ipvs::{self, VirtualServer},
    links::{self, Link},
    modules::Modules,
    nfacct::{self, Counter},
    nftables,
    ruleset::{Table, TableId},
    sysctl, xtables,
};

/// The packet-handling state of this network namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub nftables: Source<Vec<Table>>,
    pub legacy: Source<Vec<Table>>,
    pub ipsets: Source<Vec<IpSet>>,
    pub ipvs: Source<Vec<VirtualServer>>,
    pub nfacct: Source<Vec<Counter>>,
    pub links: Source<Vec<Link>>,
    pub conntrack: Source<Statistics>,
    pub sysctls: BTreeMap<&'static str, Source<String>>,
    /// The nf_tables generation when the reading began.
    pub generation: Option<u32>,
    /// nf_tables changed too fast for one of its lists to be read whole.
    pub unsettled: bool,
}

impl Snapshot {
    /// `host_root` is where the node's own files are: its list of built-in modules is read there.
    pub fn read(host_root: &Path, scope: &dyn Scope) -> Snapshot {
        let modules = Modules::read(host_root);
        let (mut generation, mut unsettled) = (None, false);
        let nftables = netfilter(&modules, "nf_tables", || {
            let mut connection = nftables::Connection::open()?;
            generation = Some(connection.generation()?);
            let tables = nftables::read_all(&mut connection, scope)?;
            unsettled = !connection.is_settled();
            Ok(tables)
        });
        Snapshot {
            nftables,
            legacy: xtables::read_all(&|table, chain| scope.wants_rules(table, chain)),
            ipsets: netfilter(&modules, "ip_set", || ipset::read(&|name| scope.wants_members(name))),
            ipvs: if ipvs::is_loaded() {
                ipvs::Connection::open().and_then(|mut connection| connection.read()).into()
            } else {
                Source::Absent
            },
            nfacct: netfilter(&modules, "nfnetlink_acct", nfacct::read),
            links: links::read().into(),
            conntrack: conntrack::statistics(),
            sysctls: sysctl::RELEVANT.into_iter().map(|name| (name, sysctl::read(name))).collect(),
            generation,
            unsettled,
        }
    }

    /// The nf_tables generation, where nf_tables is in use. It takes microseconds.
    pub fn current_generation(host_root: &Path) -> Option<u32> {
        let read = || nftables::Connection::open()?.generation();
        netfilter(&Modules::read(host_root), "nf_tables", read).get().copied()
    }

    /// Reads the rules that the scope left out, for `roots` and all that they lead to.
    pub fn load_reachable(
        &mut self,
        id: &TableId,
        roots: Vec<String>,
        scope: &dyn Scope,
    ) -> Result<(), Error> {
        let source = if id.backend == Backend::Nft { &mut self.nftables } else { &mut self.legacy };
        let Source::Present(tables) = source else { return Ok(()) };
        let Some(table) = tables.iter_mut().find(|table| table.id == *id) else { return Ok(()) };
        let is_unread = |chain: &&str| table.chains.get(*chain).is_some_and(|chain| chain.rules.is_none());
        if !table.reachable(roots.iter().map(String::as_str)).iter().any(is_unread) {
            return Ok(());
        }
        if let (Backend::Legacy, Some(family)) = (id.backend, id.family.ip()) {
            *table = xtables::read_table(family, &id.name, &|_, _| true)?;
            return Ok(());
        }
        let mut connection = nftables::Connection::open()?;
        nftables::load_reachable(&mut connection, table, roots, scope)?;
        self.unsettled |= !connection.is_settled();
        Ok(())
    }

    /// nf_tables as it is now, with this snapshot's links and ipsets. `None` if it is still at `generation`.
    pub fn nftables_since(&self, generation: u32, scope: &dyn Scope) -> Result<Option<Snapshot>, Error> {
        let mut connection = nftables::Connection::open()?;
        let present = connection.generation()?;
        if present == generation {
            return Ok(None);
        }
        Ok(Some(Snapshot {
            nftables: Source::Present(nftables::read_all(&mut connection, scope)?),
            generation: Some(present),
            unsettled: !connection.is_settled(),
            ipsets: self.ipsets.clone(),
            links: self.links.clone(),
            ..Snapshot::default()
        }))
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.legacy.items().iter().chain(self.nftables.items())
    }

    pub fn table(&self, id: &TableId) -> Option<&Table> {
        self.tables().find(|table| table.id == *id)
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.items().iter().find(|link| link.name == name)
    }

    pub fn ipset(&self, name: &str) -> Option<&IpSet> {
        self.ipsets.items().iter().find(|set| set.name == name)
    }

    pub fn ipset_at(&self, index: u16) -> Option<&IpSet> {
        self.ipsets.items().iter().find(|set| set.index == index)
    }

    pub fn sysctl(&self, name: &str) -> Option<&str> {
        self.sysctls.get(name)?.get().map(String::as_str)
    }

    /// Each source of kernel objects, by name.
    pub fn sources(&self) -> [(&'static str, Source<()>); 6] {
        [
            ("nf_tables", self.nftables.presence()),
            ("iptables-legacy", self.legacy.presence()),
            ("ipset", self.ipsets.presence()),
            ("ipvs", self.ipvs.presence()),
            ("nfacct", self.nfacct.presence()),
            ("links", self.links.presence()),
        ]
    }

    /// Why some objects may be missing from this snapshot.
    pub fn problems(&self) -> Vec<String> {
        let unreadable =
            self.sources().into_iter().filter_map(|(_, source)| source.problem().map(str::to_owned));
        unreadable
            .chain(self.unsettled.then(|| "nf_tables changes too fast to be read whole".to_owned()))
            .collect()
    }
}

/// nfnetlink answers EINVAL for a subsystem that the kernel lacks.
fn netfilter<T>(modules: &Modules, module: &str, read: impl FnOnce() -> Result<T, Error>) -> Source<T> {
    if modules.lacks(module) {
        return Source::Absent;
    }
    match read() {
        Err(error) if matches!(error.errno(), Some(Errno::EINVAL | Errno::EPROTONOSUPPORT)) => Source::Absent,
        other => other.into(),
    }
}
