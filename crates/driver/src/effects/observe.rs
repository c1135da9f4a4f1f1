//! The effects that only look.

use std::collections::BTreeSet;

use procfs::process::{Process, all_processes};
use proxyshift_dataplane::{Assessment, Summary, WithRoutes};
use proxyshift_handover::{Input, Look, SwitchStatus};
use proxyshift_kernel::Snapshot;
use proxyshift_kube_proxy::is_alive;
use proxyshift_model::{KubeProxy, Mode, Observation, ProcessId, Severity};
use proxyshift_preflight::{Facts, Rehearsing, judge};

use super::Driver;
use crate::{Error, switch::Switch};

impl Driver<'_> {
    pub(super) fn look(&mut self, with_rules: bool, process: Option<ProcessId>) -> Look {
        let observation = self.node.host.finder.observe();
        let switch = self.held.switch.as_mut().map_or(SwitchStatus::Done, Switch::status);
        let in_kernel = proxyshift_standby::families();
        let families = self.held.copy.families().or_else(|| in_kernel.as_ref().ok().cloned());
        let claims = |proxy: &KubeProxy| {
            let all = families.as_ref().filter(|_| proxy.sync.latest().is_some());
            all.is_some_and(|all| all.iter().all(|&family| proxy.sync.last(family).is_some()))
        };
        let is_claimed = with_rules && observation.proxy().is_some_and(claims);
        let families = families.unwrap_or_default();
        let is_synced = is_claimed
            && self.assess(&observation).live.is_some_and(|live| {
                !live.synced.is_empty() && families.iter().all(|family| live.synced.contains(family))
            });
        let has_standby =
            in_kernel.is_ok_and(|present| families.iter().all(|family| present.contains(family)));
        let is_dark = with_rules && !has_standby && !is_synced && {
            let now = self.assess(&observation);
            let serves = |family| {
                now.programmed.iter().any(|&plane| plane.family == family && !now.frontends(plane).is_empty())
            };
            now.snapshot.problems().is_empty() && !families.iter().copied().all(serves)
        };
        self.held.proxy_watch.watch(observation.proxy().and_then(KubeProxy::process_id));
        self.held.observation = Some(observation.clone());
        Look {
            observation,
            is_synced,
            families,
            has_standby,
            is_dark,
            is_alive: process.is_some_and(is_alive),
            switch,
        }
    }

    pub(super) fn last_observation(&self) -> Observation {
        self.held.observation.clone().unwrap_or(Observation::Absent)
    }

    pub(super) fn assess(&self, observation: &Observation) -> Assessment {
        Assessment::of(Snapshot::read(&self.node.host.finder.host_root, &Summary), observation, &[])
    }

    pub(super) fn assess_for_routes(&self, observation: &Observation) -> Assessment {
        Assessment::of(Snapshot::read(&self.node.host.finder.host_root, &WithRoutes), observation, &[])
    }

    pub(super) fn check(&mut self, to: Mode, is_rollback: bool) -> Result<Input, Error> {
        let (host, waived) = (self.node.host, &self.options.waived);
        self.held.switch.iter().try_for_each(|switch| switch.vet(to))?;
        let is_by_label = matches!(self.held.switch, Some(Switch::Label(_)));
        let observation =
            self.last_observation().restarting_with(host.split.config_for(to).filter(|_| is_by_label));
        let (host_root, cluster) = (&host.finder.host_root, &|| host.cluster_network());
        let assessment = Assessment::read(host_root, &observation, &[]);
        let mut facts = Facts::gather(host_root, to, observation, assessment);
        (facts.is_rollback, facts.is_restart) =
            (is_rollback, self.last_observation().running_mode() == Some(to));
        let wants_fix = &|id: &str, status| status == Severity::Block && !waived.contains(id);
        let facts = facts.rehearsing(&Rehearsing { host_root, cluster, asked: &[], wants_fix });
        if let Some(rule) = facts.rule_not_understood() {
            return Err(proxyshift_standby::Error::NotUnderstood(rule).into());
        }
        Ok(Input::Checked(judge(&facts, waived.clone()), facts.kept_node_port_addresses()))
    }
}

/// The processes of Calico's Felix.
pub(super) fn felix() -> BTreeSet<i32> {
    let is_felix = |process: &Process| {
        process.stat().is_ok_and(|stat| stat.comm.starts_with("calico"))
            && process.cmdline().is_ok_and(|words| words.iter().any(|word| word.ends_with("felix")))
    };
    all_processes().into_iter().flatten().flatten().filter(is_felix).map(|process| process.pid).collect()
}
