use proxyshift_kernel::{Scope, ruleset::TableId};
use proxyshift_model::Backend;

use crate::{Plane, catalogue};

/// Everything but the rules of per-Service chains, which are read only when something follows them.
pub struct Summary;

impl Scope for Summary {
    fn wants_rules(&self, table: &TableId, chain: &str) -> bool {
        !catalogue::is_per_service(table, chain)
    }

    fn wants_elements(&self, table: &TableId, set: &str) -> bool {
        // Affinity sets change with every packet, and there is one for each endpoint.
        catalogue::is_nftables_table(table)
            && !catalogue::is_per_service(table, set)
            && !set.starts_with("hairpin")
    }

    fn wants_members(&self, ipset: &str) -> bool {
        catalogue::ipset(ipset).is_some() && !ipset.ends_with("LOOP-BACK")
    }
}

/// For a caller that will decode routes. A legacy table comes in one piece, and would be fetched twice.
pub struct WithRoutes;

impl Scope for WithRoutes {
    fn wants_rules(&self, table: &TableId, chain: &str) -> bool {
        table.backend == Backend::Legacy || Summary.wants_rules(table, chain)
    }

    fn wants_elements(&self, table: &TableId, set: &str) -> bool {
        Summary.wants_elements(table, set)
    }

    fn wants_members(&self, ipset: &str) -> bool {
        Summary.wants_members(ipset)
    }
}

/// The summary of one plane's tables. Time spent on a neighbour's rules would let those go stale.
pub(crate) struct SummaryOf([TableId; 2]);

impl SummaryOf {
    pub fn plane(plane: Plane) -> SummaryOf {
        SummaryOf([plane.nat_table(), plane.filter_table()])
    }
}

impl Scope for SummaryOf {
    fn wants_rules(&self, table: &TableId, chain: &str) -> bool {
        self.0.contains(table) && Summary.wants_rules(table, chain)
    }

    fn wants_elements(&self, table: &TableId, set: &str) -> bool {
        Summary.wants_elements(table, set)
    }

    fn wants_members(&self, ipset: &str) -> bool {
        Summary.wants_members(ipset)
    }
}
