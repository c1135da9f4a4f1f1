#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot list the host's sockets: {0}")]
    Sockets(#[from] procfs::ProcError),
    #[error(transparent)]
    State(#[from] proxyshift_state::Error),
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
}
