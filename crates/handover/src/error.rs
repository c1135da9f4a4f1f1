#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It would not be safe. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// Whether it is safe cannot be told. Nothing was changed.
    #[error("could not check: {0}")]
    Unchecked(String),
    /// A step did not reach its end.
    #[error("{0}")]
    Failed(String),
    #[error("aborted")]
    Aborted,
    #[error(transparent)]
    State(#[from] proxyshift_state::Error),
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
}
