//! Makes an [`Assessment`].

use std::{collections::BTreeSet, path::Path, thread, time::Duration};

use ipnet::IpNet;
use proxyshift_kernel::{Scope, Snapshot, ipvs::Listener};
use proxyshift_model::{Mode, Observation, SyncState};

use crate::{
    Assessment, Live, Object, Owned, Plane, Summary, Usage,
    object::Claim,
    ownership::{self, Context},
    routes, virtual_servers,
};

/// The pauses, in milliseconds, for a sync to finish with the virtual servers that it makes and deletes.
const SECOND_LOOKS: [u64; 6] = [100, 400, 1000, 2000, 3000, 3500];

impl Assessment {
    /// Reads the kernel. No virtual server in `exclude_cidrs` is kube-proxy's, whatever the evidence.
    pub fn read(host_root: &Path, observation: &Observation, exclude_cidrs: &[IpNet]) -> Assessment {
        Assessment::read_within(&Summary, host_root, observation, exclude_cidrs)
    }

    pub fn read_within(
        scope: &dyn Scope,
        host_root: &Path,
        observation: &Observation,
        exclude_cidrs: &[IpNet],
    ) -> Assessment {
        let look = || Assessment::of(Snapshot::read(host_root, scope), observation, exclude_cidrs);
        let mut assessment = look();
        for wait in SECOND_LOOKS {
            let doubted = assessment.doubted();
            if doubted.is_empty() {
                break;
            }
            drop(assessment);
            thread::sleep(Duration::from_millis(wait));
            assessment = look();
            // On a busy node, each look may fall into another sync.
            for &listener in assessment.doubted().difference(&doubted) {
                assessment.claims.insert(listener, Claim::Leaving);
            }
        }
        if let Err(error) = assessment.load_reached(|owned| owned.usage == Usage::Residue) {
            assessment.problems.push(error.to_string());
        }
        assessment
    }

    pub fn of(snapshot: Snapshot, observation: &Observation, exclude_cidrs: &[IpNet]) -> Assessment {
        let proxy = observation.proxy();
        let context = Context {
            running: proxy.map(|proxy| proxy.mode),
            running_backend: proxy.and_then(|proxy| proxy.iptables_backend),
            config: proxy.and_then(|proxy| proxy.config.as_ref()),
            exclude_cidrs,
        };
        let claims = virtual_servers::claims(&snapshot, &context);
        let found = ownership::owned(&snapshot, &claims, &context);
        let programmed = ownership::programmed(&snapshot, &found, &context);
        let has_frontends = |plane: Plane| {
            match plane.mode {
            Mode::Ipvs => found.iter().any(|(_, object)| {
                matches!(object, Object::VirtualServer { listener } if listener.family() == plane.family)
            }),
            _ => !routes::frontends_in_rules(&snapshot, plane).is_empty(),
        }
        };
        let live = proxy.map(|proxy| Live::new(proxy, &programmed, has_frontends));

        let mut problems = snapshot.problems();
        if let Some(Live { mode, backend: None, synced, .. }) = &live
            && !synced.is_empty()
        {
            problems.push(format!("both iptables backends have rules of {mode} mode, and nothing shows which one kube-proxy writes"));
        }
        match (observation, proxy.map(|proxy| &proxy.sync)) {
            (Observation::Unknown(reason), _) | (_, Some(SyncState::Unknown { reason })) => {
                problems.push(reason.clone())
            }
            _ => {}
        }
        let judge = |(mode, object)| {
            let usage = live.as_ref().map_or(Usage::Unproven, |live| live.usage(mode, &object));
            Owned { object, mode, usage, catching: false }
        };
        let owned = found.into_iter().map(judge).collect();
        let mut assessment = Assessment { snapshot, owned, programmed, live, problems, claims };
        assessment.mark_catching();
        assessment
    }

    fn doubted(&self) -> BTreeSet<Listener> {
        self.claims
            .iter()
            .filter(|(_, claim)| **claim == Claim::Doubtful)
            .map(|(listener, _)| *listener)
            .collect()
    }
}
