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
    Yield,
    Tidy,
    /// The first seconds of the soak, in which the standby is still ready to serve again.
    Watch,
    /// Follows the handover, so no journal is ever at it.
    Soak,
}

impl Step {
    /// Those of the handover itself.
    pub const ALL: [Step; 10] = [
        Step::Prepare,
        Step::Serve,
        Step::Carry,
        Step::Switch,
        Step::Remove,
        Step::Sync,
        Step::Compare,
        Step::Yield,
        Step::Tidy,
        Step::Watch,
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
            Step::Watch => "watch",
            Step::Soak => "soak",
        }
    }

    /// What a node at this step is doing.
    pub fn title(self) -> &'static str {
        match self {
            Step::Prepare => "Checking and rehearsing",
            Step::Serve => "Starting the standby",
            Step::Carry => "Carrying connections over",
            Step::Switch => "Restarting kube-proxy",
            Step::Remove => "Removing the old rules",
            Step::Sync => "Waiting for the first sync",
            Step::Compare => "Comparing old and new rules",
            Step::Yield => "Removing the standby",
            Step::Tidy => "Removing leftovers",
            Step::Watch => "Watching real traffic",
            Step::Soak => "Soaking",
        }
    }

    /// The steps between two modes, or with one mode those of a restart. Only a move that is judged has a watch.
    pub fn between(from: Mode, to: Mode, is_judged: bool) -> Vec<Step> {
        use Step::*;
        // ipvs and iptables modes share chains, so neither's can go before the other has synced.
        let middle =
            if from == Mode::Nftables || to == Mode::Nftables { [Remove, Sync] } else { [Sync, Remove] };
        let mut steps =
            [&[Prepare, Serve, Carry, Switch][..], &middle, &[Compare, Yield, Tidy, Watch]].concat();
        steps.retain(|step| match step {
            Carry => from == Mode::Ipvs && from != to,
            Remove => from != to,
            Watch => is_judged,
            _ => true,
        });
        steps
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
            Step::Watch => "see that the node's real traffic is still answered".to_owned(),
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
