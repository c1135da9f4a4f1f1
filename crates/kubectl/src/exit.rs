use std::process::ExitCode;

use proxyshift_cluster::Error;

/// The exit codes, apart from 2, which the argument parser gives for wrong usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    /// Blocked, refused, failed or rolled back.
    NotDone = 1,
    CouldNotLook = 3,
}

impl Exit {
    pub fn of_error(error: &anyhow::Error) -> Exit {
        match error.downcast_ref() {
            None | Some(Error::Fixtures(_) | Error::Refused { code: 409 | 422, .. }) => Exit::NotDone,
            Some(_) => Exit::CouldNotLook,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> ExitCode {
        ExitCode::from(exit as u8)
    }
}
