use std::collections::BTreeSet;

use proxyshift_model::{counted, parse_waivers};

/// What the waive annotation says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waivers {
    pub ids: BTreeSet<String>,
    /// Names the first id that is no finding's, and counts them all.
    pub error: Option<String>,
}

impl Waivers {
    pub fn parse(annotation: &str) -> Waivers {
        let (ids, unknown) = parse_waivers(annotation);
        let error = unknown.first().map(|first| format!("ignored {}: {first}", counted(unknown.len(), "id")));
        Waivers { ids, error }
    }
}
