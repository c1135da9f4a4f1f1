#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("kube-proxy's rules cannot be copied, as this is not understood: {0}")]
    NotUnderstood(String),
    #[error("{0}")]
    Unread(String),
    #[error("cannot keep the standby in place: {0}")]
    Lost(Box<Error>),
    #[error("the thread that watches the standby has ended")]
    Unwatched,
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
}
