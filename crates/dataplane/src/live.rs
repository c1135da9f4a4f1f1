//! When kube-proxy's objects become residue: once something else provably does their work.

use proxyshift_model::{Backend, Family, KubeProxy, Mode, SyncState};

use crate::{Object, Plane, Usage};

/// The running kube-proxy, as far as the kernel bears it out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Live {
    pub mode: Mode,
    /// Where it writes its rules. `None` when both backends have some and nothing tells which.
    pub backend: Option<Backend>,
    /// The families that it has synced, and whose rules are still in the kernel.
    pub synced: Vec<Family>,
    /// The families in which nothing else is needed any more.
    covered: Vec<Family>,
}

impl Live {
    pub(crate) fn new(
        proxy: &KubeProxy,
        programmed: &[Plane],
        has_frontends: impl Fn(Plane) -> bool,
    ) -> Live {
        let own = || programmed.iter().copied().filter(|plane| plane.mode == proxy.mode);
        let only_backend = own()
            .map(|plane| plane.backend)
            .next()
            .filter(|&first| own().all(|plane| plane.backend == first));
        let backend = if proxy.mode == Mode::Nftables {
            Some(Backend::Nft)
        } else {
            proxy.iptables_backend.or(only_backend)
        };

        let proves_sync = |plane: Plane| {
            backend.is_none_or(|backend| backend == plane.backend)
                && proxy.sync.last(plane.family).is_some()
                && (matches!(proxy.sync, SyncState::PerFamily { .. }) || has_frontends(plane))
        };
        let synced: Vec<Family> = Family::ALL
            .into_iter()
            .filter(|&family| own().any(|plane| plane.family == family && proves_sync(plane)))
            .collect();
        // A family without Services, as in a single-stack cluster, has nothing to take over.
        let is_idle =
            |family| !programmed.iter().any(|&plane| plane.family == family && has_frontends(plane));
        let covered = Family::ALL
            .into_iter()
            .filter(|family| synced.contains(family) || (!synced.is_empty() && is_idle(*family)))
            .collect();
        Live { mode: proxy.mode, backend, synced, covered }
    }

    /// The rules that it maintains for a family.
    pub fn plane(&self, family: Family) -> Option<Plane> {
        Some(Plane { mode: self.mode, backend: self.backend?, family })
    }

    pub(crate) fn usage(&self, mode: Mode, object: &Object) -> Usage {
        let elsewhere =
            object.table().zip(self.backend).is_some_and(|(table, backend)| table.backend != backend);
        if mode == self.mode && !elsewhere {
            Usage::Live
        } else if object
            .family()
            .map_or(self.covered.len() == Family::ALL.len(), |family| self.covered.contains(&family))
        {
            Usage::Residue
        } else {
            Usage::Unproven
        }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::ruleset::TableId;

    use super::*;
    use {Backend::*, Family::*, Mode::*};

    const THEN: Option<jiff::Timestamp> = Some(jiff::Timestamp::UNIX_EPOCH);
    const BOTH: SyncState = SyncState::PerFamily { ipv4: THEN, ipv6: THEN };

    /// How iptables-legacy chains stand, in each family, beside these planes.
    fn legacy_chains(
        mode: Mode,
        backend: Option<Backend>,
        sync: SyncState,
        planes: &[(Mode, Backend, Family, bool)],
    ) -> [Usage; 2] {
        let proxy = KubeProxy { iptables_backend: backend, ..KubeProxy::new(mode, sync) };
        let programmed: Vec<Plane> =
            planes.iter().map(|&(mode, backend, family, _)| Plane { mode, backend, family }).collect();
        let live = Live::new(&proxy, &programmed, |plane| {
            planes.contains(&(plane.mode, plane.backend, plane.family, true))
        });
        Family::ALL.map(|family| {
            live.usage(
                Iptables,
                &Object::Chain { table: TableId::new(Legacy, family, "nat"), name: "KUBE-SERVICES".into() },
            )
        })
    }

    #[test]
    fn old_rules_are_residue_only_in_a_family_that_was_taken_over() {
        use Usage::{Residue, Unproven};
        let (old4, old6) = ((Iptables, Legacy, V4, true), (Iptables, Legacy, V6, true));
        let (new4, new6) = ((Nftables, Nft, V4, true), (Nftables, Nft, V6, true));
        let shared = SyncState::Shared { last: THEN };
        for (sync, planes, expected) in [
            (BOTH, vec![old4, old6, new4, new6], [Residue, Residue]),
            (
                SyncState::PerFamily { ipv4: THEN, ipv6: None },
                vec![old4, old6, new4, new6],
                [Residue, Unproven],
            ),
            (
                SyncState::PerFamily { ipv4: None, ipv6: None },
                vec![old4, old6, new4, new6],
                [Unproven, Unproven],
            ),
            (
                SyncState::Unknown { reason: String::new() },
                vec![old4, old6, new4, new6],
                [Unproven, Unproven],
            ),
            // The new table was flushed after its sync.
            (BOTH, vec![old4, old6], [Unproven, Unproven]),
            (shared.clone(), vec![old4, old6, new4, (Nftables, Nft, V6, false)], [Residue, Unproven]),
            (shared, vec![old4, (Iptables, Legacy, V6, false), new4], [Residue, Residue]),
        ] {
            assert_eq!(legacy_chains(Nftables, None, sync.clone(), &planes), expected, "{sync:?} {planes:?}");
        }
    }

    #[test]
    fn the_other_backend_is_residue_only_when_the_live_one_is_known() {
        let split = [(Iptables, Legacy, V4, true), (Iptables, Nft, V4, true)];
        assert_eq!(legacy_chains(Iptables, Some(Nft), BOTH, &split)[0], Usage::Residue);
        assert_eq!(legacy_chains(Iptables, Some(Legacy), BOTH, &split)[0], Usage::Live);
        assert_eq!(legacy_chains(Iptables, None, BOTH, &split)[0], Usage::Live);
        assert_eq!(legacy_chains(Iptables, Some(Nft), BOTH, &split[..1])[0], Usage::Unproven);
    }
}
