#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load the kubeconfig: {0}")]
    Kubeconfig(String),
    #[error("KUBECONFIG is not set, and this is not a pod with a service account ({0})")]
    NoCredentials(String),
    #[error("\"{0}\" is not an API server's address such as https://10.0.0.1:6443")]
    Address(String),
    #[error("cannot {action}: the API server answered {code}: {message}")]
    Refused { action: &'static str, code: u16, message: String },
    #[error("{0}")]
    Fixtures(String),
    #[error("cannot {action}: {cause}")]
    Unreachable { action: &'static str, cause: String },
}

impl Error {
    pub(crate) fn of(action: &'static str, error: kube::Error) -> Error {
        match error {
            kube::Error::Api(status) => Error::Refused { action, code: status.code, message: status.message },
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
