//! What one dump listed, and whether it can be trusted though a commit interrupted it.
//!
//! The kernel resumes a dump by counting. So an entry added before that place repeats another,
//! and one deleted there hides another.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
};

pub(super) struct Listing<T> {
    identities: Vec<u64>,
    items: Vec<T>,
}

/// A listing without its items, which can be large.
pub(super) struct Listed(Vec<u64>);

impl<T> Listing<T> {
    pub fn new() -> Self {
        Listing { identities: Vec::new(), items: Vec::new() }
    }

    /// `identity` must tell the item from every other of the dump.
    pub fn push(&mut self, identity: impl Hash, item: T) {
        let mut hasher = DefaultHasher::new();
        identity.hash(&mut hasher);
        self.identities.push(hasher.finish());
        self.items.push(item);
    }

    /// If so, it lacks a lasting entry only if both dumps hid the same one.
    pub fn has_all_of(&self, earlier: &Listed) -> bool {
        let own: HashSet<_> = self.identities.iter().collect();
        earlier.0.iter().all(|identity| own.contains(identity))
    }

    pub fn into_items(self) -> Vec<T> {
        self.items
    }

    pub fn without_repeats(self) -> Vec<T> {
        let mut seen = HashSet::new();
        let entries = self.identities.into_iter().zip(self.items);
        entries.filter_map(|(identity, item)| seen.insert(identity).then_some(item)).collect()
    }

    pub fn into_listed(self) -> Listed {
        Listed(self.identities)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(entries: &str) -> Listing<char> {
        let mut listing = Listing::new();
        entries.chars().for_each(|entry| listing.push(entry, entry));
        listing
    }

    #[test]
    fn a_second_dump_counts_if_nothing_has_gone_since_the_first() {
        for (first, second, expected) in [
            ("", "", Some("")),
            ("abcd", "abcd", Some("abcd")),
            ("abcd", "abcdef", Some("abcdef")),
            ("abbcd", "xaabcd", Some("xabcd")),
            ("abd", "abcd", Some("abcd")),
            ("abcd", "abd", None),
            ("abcd", "ab", None),
            ("abcd", "efgh", None),
        ] {
            let second = listing(second);
            let trusted = second.has_all_of(&listing(first).into_listed());
            assert_eq!(trusted.then(|| String::from_iter(second.without_repeats())).as_deref(), expected);
        }
    }
}
