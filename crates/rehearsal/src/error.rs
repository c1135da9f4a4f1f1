use std::{io, time::Duration};

use proxyshift_model::printable;

/// Why there is no rehearsal.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
    #[error("{0}")]
    Unread(String),
    #[error("kube-proxy's process or configuration cannot be seen, so it cannot be started in the twin")]
    ProxyHidden,
    #[error("kube-proxy did not sync in the twin within {} s", .0.as_secs())]
    NoSync(Duration),
    #[error(
        "kube-proxy did not open its metrics port in the twin, so its sync cannot be seen: check `metricsBindAddress`"
    )]
    NoMetrics,
    #[error("kube-proxy's rules cannot be copied, as this is not understood: {0}")]
    NotUnderstood(String),
    #[error("this node has no link {}", printable(.0))]
    NoLink(String),
    #[error("no link of this node leads to {0}: name the link on which its packets arrive")]
    NoRoute(std::net::IpAddr),
}

pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io(action, cause.into())
}
