use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("another proxyshift is changing this node (it holds {})", .0.display())]
    Busy(PathBuf),
    #[error("{} {problem}, so its contents cannot be trusted", path.display())]
    Untrusted { path: PathBuf, problem: &'static str },
    #[error("{} is damaged: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("{} has format {found}, from a newer proxyshift; this one reads up to {known}", path.display())]
    TooNew { path: PathBuf, found: u32, known: u32 },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
        let path = path.into();
        move |cause| Error::Io { action, path, cause }
    }
}
