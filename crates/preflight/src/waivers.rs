use std::collections::BTreeSet;

use proxyshift_model::{clipped, printable};

use crate::ids;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{}\" is not a finding: use {}", printable(.0), ids().collect::<Vec<_>>().join(", "))]
pub struct UnknownId(String);

pub fn known_id(text: &str) -> Result<&'static str, UnknownId> {
    let text = text.trim();
    ids().find(|id| id.eq_ignore_ascii_case(text)).ok_or_else(|| UnknownId(clipped(text, 64)))
}

/// Reads ids separated by commas or white space. A misspelt one waives nothing, and is returned.
pub fn parse_waivers(text: &str) -> (BTreeSet<String>, Vec<UnknownId>) {
    let words = text
        .split(|c: char| c == ',' || c == '\u{feff}' || c.is_whitespace())
        .filter(|word| !word.is_empty());
    let (known, unknown): (Vec<_>, Vec<_>) = words.map(known_id).partition(Result::is_ok);
    (
        known.into_iter().flatten().map(str::to_owned).collect(),
        unknown.into_iter().filter_map(Result::err).collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waivers_parse_as_people_type_them() {
        let (known, unknown) = parse_waivers("\u{feff}Forward-Policy, residue,,\r\nforward_policy");
        assert_eq!(Vec::from_iter(known), ["forward-policy", "residue"]);
        assert_eq!(unknown, [UnknownId("forward_policy".into())]);
    }
}
