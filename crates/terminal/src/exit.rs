use std::process::ExitCode;

/// The exit codes, apart from 2, which the argument parser gives for wrong usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    /// Blocked, refused, failed or rolled back, or a cleanup that had to keep something.
    NotDone = 1,
    CouldNotCheck = 3,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> ExitCode {
        ExitCode::from(exit as u8)
    }
}
