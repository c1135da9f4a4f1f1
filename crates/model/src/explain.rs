//! The findings' ids, and what the manual says of each.

use std::collections::BTreeSet;

use crate::{clipped, printable};

/// Each finding has a section, headed by its id.
const PAGES: [&str; 3] = [
    include_str!("../../../docs/findings/kube-proxy.md"),
    include_str!("../../../docs/findings/host.md"),
    include_str!("../../../docs/findings/rules.md"),
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{}\" is not a finding: use {}", printable(.0), Vec::from_iter(finding_ids()).join(", "))]
pub struct UnknownId(String);

/// Each id, with what its finding means, why it matters and what to do.
pub fn explanations() -> impl Iterator<Item = (&'static str, &'static str)> {
    let sections = PAGES.iter().flat_map(|page| page.split("\n## ").skip(1));
    sections.filter_map(|section| section.split_once('\n')).map(|(id, text)| (id.trim(), text.trim()))
}

pub fn finding_ids() -> impl Iterator<Item = &'static str> {
    explanations().map(|(id, _)| id)
}

pub fn known_id(text: &str) -> Result<&'static str, UnknownId> {
    let text = text.trim();
    finding_ids().find(|id| id.eq_ignore_ascii_case(text)).ok_or_else(|| UnknownId(clipped(text, 64)))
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
