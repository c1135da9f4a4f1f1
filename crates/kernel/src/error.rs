use std::io;

use nix::errno::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {}", explain(*errno))]
    Kernel { action: String, errno: Errno },
    #[error("cannot understand {0}")]
    Malformed(&'static str),
    #[error("{program} failed: {problem}")]
    Program { program: String, problem: String },
}

impl Error {
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Error::Kernel { errno, .. } => Some(*errno),
            _ => None,
        }
    }

    /// Someone else committed to nf_tables after the generation that guarded a batch.
    pub fn is_stale_generation(&self) -> bool {
        self.errno() == Some(Errno::ERESTART)
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.errno(), Some(Errno::EPERM | Errno::EACCES))
    }

    pub fn is_not_found(&self) -> bool {
        self.errno() == Some(Errno::ENOENT)
    }

    pub(crate) fn io(action: impl Into<String>, cause: &io::Error) -> Error {
        Error::Kernel {
            action: action.into(),
            errno: cause.raw_os_error().map_or(Errno::EIO, Errno::from_raw),
        }
    }
}

fn explain(errno: Errno) -> &'static str {
    match errno {
        Errno::EPERM | Errno::EACCES => "permission denied (this needs root, with CAP_NET_ADMIN)",
        Errno::EBUSY => "something still refers to it",
        Errno::ERESTART => "another program changed the rules meanwhile",
        Errno::UnknownErrno => "the kernel refused",
        other => other.desc(),
    }
}
