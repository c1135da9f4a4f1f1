//! How the nodes' kube-proxy gets restarted. The agents choose; this foresees their choice.

use jiff::Timestamp;
use proxyshift_model::Mode;

use crate::{Agent, Node, Refusal, some_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    Label,
    Exec,
    /// Each node is armed in its turn, and the operator restarts its kube-proxy.
    Wait,
    /// One change restarts every kube-proxy. Holds its manager, if it has one.
    ArmAll(Option<&'static str>),
}

/// kube-proxy's, as they bear on a move to one mode.
pub enum DaemonSets {
    None,
    One { manager: Option<&'static str> },
    Split { fault: Option<String>, has_mode: bool },
}

impl Switch {
    pub fn of(
        sets: DaemonSets,
        nodes: &[&Node],
        to: Mode,
        arm_all: bool,
        now: Timestamp,
    ) -> Result<Switch, Refusal> {
        let those = |is: &dyn Fn(&Node) -> bool| {
            Some(some_of(nodes.iter().filter(|node| is(node)).map(|node| node.name())))
                .filter(|names| !names.is_empty())
        };
        those(&|node| node.agent(now) != Agent::Live).map(Refusal::NoAgent).map_or(Ok(()), Err)?;
        those(&|node| node.record().observe_only).map(Refusal::OnlyObserving).map_or(Ok(()), Err)?;
        match sets {
            _ if nodes.iter().all(|node| node.record().exec) => Ok(Switch::Exec),
            DaemonSets::None => Ok(Switch::Wait),
            DaemonSets::One { manager: None } if !arm_all => Err(Refusal::NotSplit(to)),
            DaemonSets::One { manager } => Ok(Switch::ArmAll(manager)),
            DaemonSets::Split { .. } if arm_all => Err(Refusal::Split),
            DaemonSets::Split { fault: Some(fault), .. } => Err(Refusal::BrokenSplit(fault)),
            DaemonSets::Split { has_mode: false, .. } => Err(Refusal::NoDaemonSet(to)),
            DaemonSets::Split { .. } => Ok(Switch::Label),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Switch::Label => "label",
            Switch::Exec => "exec",
            Switch::Wait | Switch::ArmAll(_) => "wait",
        }
    }
}
