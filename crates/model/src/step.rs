use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Mode;

/// A handover's steps, in order. The way back takes the same ones. Journals store these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Prepare,
    Serve,
    Carry,
    Switch,
    Remove,
    Sync,
    Compare,
    Tidy,
    Yield,
    /// Follows the handover, so no journal is ever at it.
    Soak,
}

impl Step {
    /// Those of the handover itself.
    pub const ALL: [Step; 9] = [
        Step::Prepare,
        Step::Serve,
        Step::Carry,
        Step::Switch,
        Step::Remove,
        Step::Sync,
        Step::Compare,
        Step::Tidy,
        Step::Yield,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Step::Prepare => "prepare",
            Step::Serve => "serve",
            Step::Carry => "carry",
            Step::Switch => "switch",
            Step::Remove => "remove",
            Step::Sync => "sync",
            Step::Compare => "compare",
            Step::Tidy => "tidy",
            Step::Yield => "yield",
            Step::Soak => "soak",
        }
    }

    /// The steps of a move between two modes.
    pub fn between(from: Mode, to: Mode) -> impl Iterator<Item = Step> {
        Step::ALL.into_iter().filter(move |step| match step {
            Step::Carry => from == Mode::Ipvs,
            // ipvs and iptables modes share chains, so neither's can go before the other has synced.
            Step::Remove => from == Mode::Nftables || to == Mode::Nftables,
            _ => true,
        })
    }

    pub fn purpose(self, from: Mode, to: Mode) -> String {
        match self {
            Step::Prepare => format!("check the node, and decode what {from} mode routes"),
            Step::Serve => "let a standby copy of those routes serve the traffic".to_owned(),
            Step::Carry => "move IPVS's open connections into conntrack".to_owned(),
            Step::Switch => format!("have kube-proxy restarted in {to} mode"),
            Step::Remove => format!("back up and remove {from} mode's objects"),
            Step::Sync => format!("wait until {to} mode has synced"),
            Step::Compare => "compare the new routes with the old, and carry affinity over".to_owned(),
            Step::Tidy => "back up and remove all residue".to_owned(),
            Step::Soak => format!("compare the signals of {to} mode with those of {from} mode"),
            Step::Yield => "remove the standby, and run the traffic probes".to_owned(),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
