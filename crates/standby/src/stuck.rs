//! The conntrack entries that would keep a client from the standby's backends: untranslated handshakes,
//! and UDP flows to an endpoint that has gone.

use std::collections::BTreeSet;

use proxyshift_dataplane::flows;
use proxyshift_kernel::{conntrack, links};
use proxyshift_model::Frontend;

use crate::{Error, Routes};

/// Deletes those of `frontends`, and says how many there were.
pub fn release(routes: &Routes, frontends: &BTreeSet<Frontend>) -> Result<usize, Error> {
    let local = flows::local_addresses(&links::read()?);
    let stuck = flows::suspects(frontends, &local, |flow| {
        let leads_to_backend = |frontend| {
            routes.route(&frontend).is_some_and(|route| route.backends().contains(&flow.backend()))
        };
        !flow.is_ipvs() && !flows::addressed(flow, &local).any(leads_to_backend)
    })?;
    Ok(conntrack::delete(&stuck)?)
}

pub fn release_all(routes: &Routes) -> Result<usize, Error> {
    release(routes, &routes.routes().map(|(frontend, _)| *frontend).collect())
}
