//! The conntrack entries that would keep a client from the standby's backends: untranslated handshakes,
//! and UDP flows to an endpoint that has gone.

use std::{collections::BTreeSet, net::SocketAddr};

use proxyshift_dataplane::flows;
use proxyshift_kernel::{conntrack, links};
use proxyshift_model::{Frontend, Protocol};

use crate::Error;

/// Deletes those of `frontends` that lead to no backend that `serves`, and says how many there were.
pub(crate) fn release(
    frontends: &BTreeSet<Frontend>,
    serves: impl Fn(&Frontend, SocketAddr) -> bool,
) -> Result<usize, Error> {
    let local = flows::local_addresses(&links::read()?);
    let stuck = flows::suspects(frontends, &local, |flow| {
        // A handshake with a pod that has just left may be about to succeed.
        let is_under_way = flow.protocol != Protocol::Udp && flow.is_diverted();
        !flow.is_ipvs()
            && !is_under_way
            && !flows::addressed(flow, &local).any(|frontend| serves(&frontend, flow.backend()))
    })?;
    Ok(conntrack::delete(&stuck)?)
}
