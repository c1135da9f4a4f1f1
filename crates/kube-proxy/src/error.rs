use std::{io, net::SocketAddr, path::PathBuf};

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why something about kube-proxy is unknown.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("only root can examine kube-proxy's process")]
    NotRoot,
    #[error("the host's processes are hidden from this container: it needs hostPID")]
    HostHidden,
    #[error("cannot list {0}: {1}")]
    List(&'static str, io::Error),
    #[error("cannot examine process {0}, which may be kube-proxy: {1}")]
    Examine(i32, Cause),
    #[error("{} kube-proxies run at once: {}", .0.len(), .0.join(" and "))]
    Several(Vec<String>),

    #[error("cannot read {}: {}", .0.display(), .1)]
    File(PathBuf, Cause),
    #[error("cannot read kube-proxy's flags: {0}")]
    Flags(Cause),
    #[error("kubelite has no --proxy-args-file")]
    NoArgsFile,
    #[error("kube-proxy is disabled from the next start")]
    Disabled,

    #[error("the kube-proxy URL \"{0}\" {1}")]
    Url(String, &'static str),
    #[error("it is not listening on its metrics port")]
    NotListening,
    #[error("{0} belongs to user {1}, not root, so it is not believed")]
    PortNotRoots(SocketAddr, u32),
    #[error("{0} changed hands while it was being read")]
    PortChangedHands(SocketAddr),
    #[error("cannot read {0}: {1}")]
    Page(String, Cause),
    #[error("{process} runs, but {reason}, and its settings do not prove a kube-proxy mode{}", aside(.settings))]
    ModeUnproven { process: String, reason: Box<Error>, settings: Option<Box<Error>> },
}

fn aside(problem: &Option<Box<Error>>) -> String {
    problem.as_ref().map(|problem| format!(" ({problem})")).unwrap_or_default()
}
