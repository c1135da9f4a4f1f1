//! Finds out what the kernel can do by doing it, in a network namespace that ends with the trial.
//!
//! As with kube-proxy's own rules, the kernel loads the modules that a trial needs.

use std::{net::SocketAddr, time::Duration};

use nix::errno::Errno;
use proxyshift_model::{Backend, Family, Protocol};

use crate::{
    Error, ipset, ipvs, links,
    netlink::{Messages, Socket, address_family},
    nftables::{Batch, Connection, Holds, SetSpec, TableWriter},
    ruleset::{Action, Base, ChainKind, CtStates, Effect, Field, Hook, Lookup, Rule, Test},
    twin, xtables,
};

/// Never `kube-proxy`: Calico watches for that name.
const TABLE: &str = "proxyshift-trial";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Feature {
    Nftables(Family, Expression),
    Match(Backend, Family, &'static str),
    Target(Backend, Family, &'static str),
    IpvsScheduler(String),
    IpSet(&'static str),
    DummyLink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expression {
    NatChain,
    Dnat,
    Masquerade,
    Conntrack,
    Random,
    Fib,
    Reject,
    VerdictMap,
    TimeoutSet,
    SourceHash,
    Ranges,
    Socket,
}

/// The features that do not work, each with the kernel's answer. Fails if none could be tried.
pub fn missing(features: &[Feature]) -> Result<Vec<(Feature, Error)>, Error> {
    twin::in_new_namespace(|| {
        // Each commit waits for the kernel's readers, so try all of nf_tables at once first.
        let in_nftables = |feature: &&Feature| matches!(feature, Feature::Nftables(..));
        let all_work = commit(features.iter().filter(in_nftables)).is_ok();
        let remaining = features.iter().filter(|feature| !(all_work && in_nftables(feature)));
        Ok(remaining.filter_map(|feature| Some((feature.clone(), attempt(feature).err()?))).collect())
    })
}

fn attempt(feature: &Feature) -> Result<(), Error> {
    match feature {
        Feature::Nftables(..) => commit([feature].into_iter()),
        Feature::Match(backend, family, name) => extension(*backend, *family, name, false),
        Feature::Target(backend, family, name) => extension(*backend, *family, name, true),
        Feature::IpvsScheduler(scheduler) => ipvs::Connection::open()?.create([&ipvs::VirtualServer {
            listener: ipvs::Listener::Address(Protocol::Tcp, SocketAddr::from(([192, 0, 2, 1], 80))),
            scheduler: scheduler.clone(),
            flags: 0,
            timeout: 0,
            netmask: u32::MAX,
            persistence_engine: None,
            real_servers: Vec::new(),
        }]),
        Feature::IpSet(kind) => ipset::find_type(kind),
        Feature::DummyLink => links::ensure_dummy("trial", false).map(drop),
    }
}

fn commit<'a>(features: impl Iterator<Item = &'a Feature>) -> Result<(), Error> {
    let mut batch = Batch::default();
    for (index, feature) in features.enumerate() {
        if let Feature::Nftables(family, expression) = feature {
            define(&mut batch.replace_table(*family, &format!("{TABLE}-{index}"), "trial"), *expression)?;
        }
    }
    if batch.is_empty() { Ok(()) } else { Connection::open()?.commit(&mut batch.seal(), None) }
}

fn define(table: &mut TableWriter<'_>, expression: Expression) -> Result<(), Error> {
    let frontend = [Field::Destination, Field::Protocol, Field::DestinationPort];
    let mut set = |spec: SetSpec<'_>| {
        table.set("set", spec);
        Lookup { set: "set".to_owned(), key: spec.key.to_vec() }
    };
    let plain = |key| SetSpec { key, ..SetSpec::default() };
    let (filter, nat) = (ChainKind::Filter, ChainKind::Nat);
    let (kind, hook, rule) = match expression {
        Expression::NatChain => (nat, Hook::Prerouting, Rule::doing(Action::Accept)),
        Expression::Dnat => (
            nat,
            Hook::Prerouting,
            Rule::doing(Action::DnatMap(set(SetSpec { value: Holds::Endpoints, ..plain(&frontend) }))),
        ),
        Expression::Masquerade => (nat, Hook::Postrouting, Rule::doing(Action::Masquerade)),
        Expression::Conntrack => (filter, Hook::Input, Rule::default().when(Test::CtState(CtStates::NEW))),
        Expression::Random => (
            filter,
            Hook::Input,
            Rule::default().when(Test::InSet(set(plain(&[Field::Number { count: 2, first: 0 }])))),
        ),
        Expression::SourceHash => (
            filter,
            Hook::Input,
            Rule::default().when(Test::InSet(set(plain(&[Field::SourceHash { count: 2, first: 0 }])))),
        ),
        Expression::Fib => (filter, Hook::Prerouting, Rule::default().when(Test::SourceIsLocal)),
        Expression::Reject => (filter, Hook::Prerouting, Rule::doing(Action::Reject)),
        Expression::VerdictMap => (
            filter,
            Hook::Input,
            Rule::doing(Action::VerdictMap(set(SetSpec { value: Holds::Verdicts, ..plain(&frontend) }))),
        ),
        Expression::TimeoutSet => {
            let lookup = set(SetSpec {
                timeout: Some(Duration::from_secs(1)),
                dynamic: true,
                ..plain(&[Field::Source])
            });
            (filter, Hook::Input, Rule { effects: vec![Effect::Note(lookup)], ..Rule::default() })
        }
        Expression::Ranges => (
            filter,
            Hook::Input,
            Rule::default().when(Test::InSet(set(SetSpec { intervals: true, ..plain(&frontend) }))),
        ),
        Expression::Socket => (filter, Hook::Prerouting, Rule::default().when(Test::HasSocket)),
    };
    table.chain("chain", Some(Base { hook, priority: 0, kind, drops_by_default: false }), &[rule])
}

/// Asks for revision 0 to 3 of an x_tables extension, as iptables does before it uses one.
fn extension(backend: Backend, family: Family, name: &str, is_target: bool) -> Result<(), Error> {
    const COMPAT: u8 = 11;
    let ask = |revision: u8| match backend {
        Backend::Legacy => xtables::find_extension(family, name, revision, is_target),
        Backend::Nft => {
            let mut request = Messages::default();
            request
                .netfilter(COMPAT, 0, 0, address_family(family))
                .name(1, name)
                .be32(2, revision.into())
                .be32(3, is_target.into());
            Socket::netfilter()?.get(&format!("find {name}"), &request).map(drop)
        }
    };
    (1..=3).fold(ask(0), |found, revision| match found {
        Err(error) if error.errno() == Some(Errno::EPROTONOSUPPORT) => ask(revision),
        other => other,
    })
}

/// As in `uname -r`.
pub fn kernel_release() -> Result<String, Error> {
    let system = nix::sys::utsname::uname()
        .map_err(|errno| Error::Kernel { action: "ask for the kernel's release".into(), errno })?;
    Ok(system.release().to_string_lossy().into_owned())
}
