//! The record of which request values have run, and how they ended.

use proxyshift_model::{Request, Status};
use proxyshift_state::Document;
use serde::{Deserialize, Serialize};

const REMEMBERED: usize = 128;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The last is the one that the Node shows. Only it can be unfinished.
    statuses: Vec<Status>,
}

impl Document for Ledger {
    const KIND: &'static str = "requests";
    const VERSION: u32 = 1;
}

impl Ledger {
    pub fn latest(&self) -> Option<&Status> {
        self.statuses.last()
    }

    pub fn all(&self) -> &[Status] {
        &self.statuses
    }

    pub fn find(&self, value: &str) -> Option<&Status> {
        self.statuses.iter().find(|status| same_request(&status.request, value))
    }

    pub fn put(&mut self, status: Status) {
        self.statuses.retain(|earlier| !same_request(&earlier.request, &status.request));
        self.statuses.push(status);
        if self.statuses.len() > REMEMBERED {
            self.statuses.remove(0);
        }
    }
}

/// Case and spaces do not make a new request.
pub fn same_request(one: &str, other: &str) -> bool {
    one == other || one.parse::<Request>().is_ok_and(|request| other.parse() == Ok(request))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_value_has_one_entry_and_the_oldest_are_forgotten() {
        let mut ledger = Ledger::default();
        let mut put = |value: &str| ledger.put(Status::begin(value, Timestamp::UNIX_EPOCH));
        (0..=REMEMBERED).for_each(|id| put(&format!("plan@{id}")));
        put(" PLAN @ 5");
        assert_eq!(ledger.statuses.len(), REMEMBERED);
        assert_eq!(ledger.find("plan@5"), ledger.latest());
        assert!(ledger.find("plan@0").is_none() && ledger.find("plan@1").is_some());
        assert!(!same_request("nonsense", "other nonsense"));
    }
}
