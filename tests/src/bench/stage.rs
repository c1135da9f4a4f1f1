//! A cluster of some size, whose node can be given the rules of each mode in turn.

use std::{cell::Cell, ops::Deref};

use crate::{Backend, Host, Lab, Port, Proxy, Service};

/// Above it, real kube-proxy takes minutes over some modes.
const LARGE: usize = 2000;
/// Its backend refuses every connection, from the kernel.
pub(super) const REFUSING: &str = "10.96.0.101:80";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rules {
    Legacy,
    IptablesNft,
    Nftables,
}

impl Rules {
    pub const ALL: [Rules; 3] = [Rules::Nftables, Rules::Legacy, Rules::IptablesNft];

    pub fn name(self) -> &'static str {
        ["iptables-legacy", "iptables-nft", "nftables"][self as usize]
    }

    pub fn mode(self) -> &'static str {
        if self == Rules::Nftables { "nftables" } else { "iptables" }
    }

    pub fn backend(self) -> Backend {
        if self == Rules::Legacy { Backend::Legacy } else { Backend::Nft }
    }
}

pub(super) struct Stage {
    lab: Lab,
    pub services: usize,
    loaded: Cell<Option<Rules>>,
}

impl Stage {
    pub fn new(services: usize) -> Stage {
        let lab = Lab::new();
        let refusing = Service::new("refusing", "10.96.0.101", &[crate::Pod::A])
            .ports(&[Port { target: 9, ..Port::TCP }]);
        lab.api.create(
            Service::fillers_for_benchmark(services.saturating_sub(2))
                .into_iter()
                .chain([Service::probe(), refusing]),
        );
        Stage { lab, services, loaded: Cell::new(None) }
    }

    pub fn is_large(&self) -> bool {
        self.services > LARGE
    }

    /// Has real kube-proxy program these rules and no others, unless it already has. Gives the node.
    pub fn serve(&self, rules: Rules) -> Host {
        if self.loaded.get() != Some(rules) {
            self.wipe();
            self.lab.start_proxy(Proxy::mode(rules.mode()).backend(rules.backend()));
            self.loaded.set(Some(rules));
        }
        self.lab.backend(rules.backend())
    }

    /// The same, except that large iptables-nft rules, which kube-proxy does not finish, are restored
    /// from its legacy ones, with no kube-proxy running.
    pub fn load(&self, rules: Rules) -> Host {
        if !(self.is_large() && rules == Rules::IptablesNft) {
            return self.serve(rules);
        }
        // In the order of their names, chains cost the stock tools thirty times as much.
        self.serve(Rules::Legacy).sh("for table in filter nat; do
            iptables-save -t $table >saved; echo \"*$table\"; grep ^: saved | shuf; grep ^- saved; echo COMMIT
        done >rules");
        self.wipe();
        let node = self.lab.backend(Backend::Nft);
        node.sh("for name in $(grep -o 'nfacct-name *[a-z_]*' rules | awk '{print $2}' | sort -u); do nfacct add $name; done
            iptables-restore rules");
        node
    }

    /// Ends kube-proxy, and leaves the rules to the caller.
    pub fn abandon(&self) {
        self.lab.stop_proxy();
        self.loaded.set(None);
    }

    fn wipe(&self) {
        self.abandon();
        self.lab.sh("nft flush ruleset; rm -rf \"$STATE_DIR\"");
        self.lab.proxyshift("cleanup --mode iptables --apply").success();
    }
}

impl Deref for Stage {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}
