use std::{fmt, str::FromStr};

use crate::{Mode, UnknownMode, printable};

const LONGEST: usize = 200;

/// What an operator asks of a node: `ACTION[:MODE][@ID]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub action: Action,
    pub mode: Option<Mode>,
    /// Means nothing. It makes a new value out of a request that has already run.
    pub id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Check,
    Plan,
    Cleanup,
    Restore,
    Migrate,
    Restart,
    Rollback,
    Verify,
    Abort,
}

impl Action {
    pub const ALL: [Action; 9] = [
        Action::Check,
        Action::Plan,
        Action::Cleanup,
        Action::Restore,
        Action::Migrate,
        Action::Restart,
        Action::Rollback,
        Action::Verify,
        Action::Abort,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Action::Check => "check",
            Action::Plan => "plan",
            Action::Cleanup => "cleanup",
            Action::Restore => "restore",
            Action::Migrate => "migrate",
            Action::Restart => "restart",
            Action::Rollback => "rollback",
            Action::Verify => "verify",
            Action::Abort => "abort",
        }
    }

    pub fn takes_mode(self) -> bool {
        matches!(self, Action::Check | Action::Plan | Action::Cleanup | Action::Migrate)
    }

    pub fn is_handover(self) -> bool {
        matches!(self, Action::Migrate | Action::Restart | Action::Rollback | Action::Abort)
    }

    pub fn changes_node(self) -> bool {
        !matches!(self, Action::Check | Action::Plan | Action::Verify)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}. Valid forms: {forms}; add @ID to any of them to run it again", forms = valid_forms())]
pub struct InvalidRequest(String);

fn valid_forms() -> String {
    Action::ALL
        .map(|action| format!("{action}{}", if action.takes_mode() { "[:MODE]" } else { "" }))
        .join(", ")
}

impl FromStr for Request {
    type Err = InvalidRequest;

    fn from_str(text: &str) -> Result<Request, InvalidRequest> {
        if text.len() > LONGEST {
            return Err(InvalidRequest(format!("the request is longer than {LONGEST} bytes")));
        }
        let (rest, id) = split(text.trim_start_matches('\u{feff}'), '@');
        let (name, mode) = split(rest, ':');
        let action = (Action::ALL.into_iter())
            .find(|action| action.as_str().eq_ignore_ascii_case(name))
            .ok_or_else(|| InvalidRequest(format!("\"{}\" is not an action", printable(name))))?;
        if mode.is_some() && !action.takes_mode() {
            return Err(InvalidRequest(format!("{action} takes no mode")));
        }
        if id.is_some_and(|id| id.is_empty() || printable(id) != id) {
            return Err(InvalidRequest("the id after @ must be printable text, and not empty".into()));
        }
        let mode =
            mode.map(str::parse).transpose().map_err(|e: UnknownMode| InvalidRequest(e.to_string()))?;
        Ok(Request { action, mode, id: id.map(str::to_owned) })
    }
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text.trim(), None), |(left, right)| (left.trim(), Some(right.trim())))
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.action)?;
        self.mode.iter().try_for_each(|mode| write!(f, ":{mode}"))?;
        self.id.iter().try_for_each(|id| write!(f, "@{id}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_parse_as_people_type_them() {
        for (text, clean) in [
            ("plan", "plan"),
            ("\u{feff} CleanUp : IPVS @ Ticket-7\r\n", "cleanup:ipvs@Ticket-7"),
            ("restore@2026-12-25T09:00:00Z", "restore@2026-12-25T09:00:00Z"),
            ("migrate:nftables@a@b", "migrate:nftables@a@b"),
        ] {
            assert_eq!(text.parse::<Request>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn errors_name_the_cause_and_the_valid_forms() {
        for (text, cause) in [
            ("clean\x1bup", "\"clean\\u{1b}up\" is not an action"),
            ("cleanup:nft", "\"nft\" is not a kube-proxy mode"),
            ("cleanup:", "\"\" is not a kube-proxy mode"),
            ("restore:ipvs", "restore takes no mode"),
            ("plan@", "the id after @"),
            ("plan@a\nb", "the id after @"),
            (&format!("plan@{}", "x".repeat(200)), "the request is longer than 200 bytes"),
        ] {
            let error = text.parse::<Request>().unwrap_err().to_string();
            assert!(error.starts_with(cause) && error.contains("cleanup[:MODE], restore, "), "{error}");
        }
    }
}
