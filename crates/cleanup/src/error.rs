#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It would not be safe. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// Whether it is safe cannot be told. Nothing was changed.
    #[error("could not check: {0}")]
    Unchecked(String),
    /// What was planned from is no longer so.
    #[error("{0} changed while it was being cleaned")]
    Changed(String),
    #[error("{cause}. Part of the cleanup may be done: `proxyshift restore {backup}` undoes it")]
    Incomplete { backup: String, cause: Box<Error> },
    #[error("{0} is not as expected after the change")]
    Unconfirmed(String),
    #[error(transparent)]
    State(#[from] proxyshift_state::Error),
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
}
