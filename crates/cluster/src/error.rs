use std::time::Duration;

/// In seconds. The API server itself asks for 32 at most.
pub(crate) const LONGEST_RETRY_AFTER: u32 = 60;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("cannot load the kubeconfig: {0}")]
    Kubeconfig(String),
    #[error("KUBECONFIG is not set, and this is not a pod with a service account ({0})")]
    NoCredentials(String),
    #[error("\"{0}\" is not an API server's address such as https://10.0.0.1:6443")]
    Address(String),
    #[error("cannot {action}: the API server answered {code}: {message}")]
    Refused { action: &'static str, code: u16, message: String, retry_after: Duration },
    #[error("{0}")]
    Fixtures(String),
    #[error("cannot {action}: {cause}")]
    Unreachable { action: &'static str, cause: String },
}

impl Error {
    pub(crate) fn of(action: &'static str, error: kube::Error) -> Error {
        match error {
            kube::Error::Api(status) => {
                let seconds = status.details.map_or(0, |details| details.retry_after_seconds);
                let retry_after = Duration::from_secs(seconds.min(LONGEST_RETRY_AFTER).into());
                Error::Refused { action, code: status.code, message: status.message, retry_after }
            }
            other => Error::Unreachable { action, cause: root_cause(&other) },
        }
    }

    /// Whether the same call could succeed later without anyone's help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Error::Unreachable { .. } | Error::Refused { code: 401 | 408 | 429 | 500.., .. })
    }
}

/// The outer layers say only "client error (Connect)".
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
