//! Which flows the carry-over keeps in memory at once, and which it holds together.

use std::collections::BTreeMap;

/// The lowest groups from `first` on that fit `limit`, out of one listing. A group is never split,
/// so a single one may be larger.
pub(crate) struct Round<K, T> {
    first: Option<K>,
    limit: usize,
    groups: BTreeMap<K, Vec<T>>,
    size: usize,
    /// The first group that did not fit, where the next round starts.
    pub rest: Option<K>,
}

impl<K: Copy + Ord, T> Round<K, T> {
    pub fn new(first: Option<K>, limit: usize) -> Self {
        Round { first, limit, groups: BTreeMap::new(), size: 0, rest: None }
    }

    pub fn offer(&mut self, key: K, item: T) {
        if self.first.is_some_and(|first| key < first) || self.rest.is_some_and(|rest| key >= rest) {
            return;
        }
        self.groups.entry(key).or_default().push(item);
        self.size += 1;
        while self.size > self.limit
            && self.groups.len() > 1
            && let Some((key, items)) = self.groups.pop_last()
        {
            self.size -= items.len();
            self.rest = Some(key);
        }
    }

    /// Takes out as many groups as fit `limit`, and at least one.
    pub fn batch(&mut self, limit: usize) -> Option<(Vec<K>, Vec<T>)> {
        let (key, mut items) = self.groups.pop_first()?;
        let mut keys = vec![key];
        while let Some(next) =
            self.groups.first_entry().filter(|next| items.len() + next.get().len() <= limit)
        {
            keys.push(*next.key());
            items.extend(next.remove());
        }
        Some((keys, items))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_group_comes_once_and_whole() {
        // A letter is a flow of that group. Rounds take 4 flows, and batches 3.
        for (listing, expected) in [
            ("", ""),
            ("cab", "abc"),
            ("abab", "aa bb"),
            ("edcbaabcde", "aa bb | cc dd | ee"),
            ("bbbbbbac", "a | bbbbbb | c"),
            ("caaaaab", "aaaaa | bc"),
        ] {
            let (mut rounds, mut first) = (Vec::new(), None);
            while rounds.is_empty() || first.is_some() {
                let mut round = Round::new(first, 4);
                listing.chars().for_each(|flow| round.offer(flow, flow));
                let batches =
                    std::iter::from_fn(|| round.batch(3)).map(|(_, flows)| String::from_iter(flows));
                rounds.push(Vec::from_iter(batches).join(" "));
                first = round.rest;
            }
            assert_eq!(rounds.join(" | "), expected);
        }
    }
}
