use std::time::Duration;

/// Much longer would overflow a deadline, and nothing here is worth waiting a year for.
const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PeriodError {
    #[error("it must be at most 7 days")]
    TooLong,
    #[error(transparent)]
    Syntax(#[from] humantime::DurationError),
}

/// A duration as people type it, in a flag or an annotation.
pub fn period(text: &str) -> Result<Duration, PeriodError> {
    match humantime::parse_duration(text.trim_start_matches('\u{feff}').trim()) {
        Ok(period) if period > LONGEST => Err(PeriodError::TooLong),
        parsed => Ok(parsed?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_parse_as_people_type_them() {
        for text in ["90m", "1h30m", "1.5h", "90 minutes", "\u{feff} 1h 30m\r\n"] {
            assert_eq!(period(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        for (text, cause) in [("90", "unit needed"), ("90M", "at most 7 days"), ("90 Min", "\"Min\"")] {
            assert!(
                period(text).is_err_and(|error| error.to_string().contains(cause)),
                "{text}: {:?}",
                period(text)
            );
        }
    }
}
