use crate::Error;

/// One subsystem's contents. "Not in this kernel" and "could not look" are different answers.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Source<T> {
    Present(T),
    #[default]
    Absent,
    Unreadable(String),
}

impl<T> Source<T> {
    pub fn get(&self) -> Option<&T> {
        match self {
            Source::Present(contents) => Some(contents),
            _ => None,
        }
    }

    pub fn problem(&self) -> Option<&str> {
        match self {
            Source::Unreadable(problem) => Some(problem),
            _ => None,
        }
    }

    pub(crate) fn presence(&self) -> Source<()> {
        match self {
            Source::Present(_) => Source::Present(()),
            Source::Absent => Source::Absent,
            Source::Unreadable(problem) => Source::Unreadable(problem.clone()),
        }
    }
}

impl<T> Source<Vec<T>> {
    /// What was read: nothing, if the source is absent or unreadable.
    pub fn items(&self) -> &[T] {
        self.get().map_or(&[], Vec::as_slice)
    }
}

impl<T> From<Result<T, Error>> for Source<T> {
    fn from(result: Result<T, Error>) -> Source<T> {
        result.map_or_else(|error| Source::Unreadable(error.to_string()), Source::Present)
    }
}
