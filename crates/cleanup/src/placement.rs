//! Puts removed jumps back among rules that neighbours may have changed since.

use serde::{Deserialize, Serialize};

/// One rule of a built-in chain, as it stood at the cleanup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Slot {
    /// The rule in words, by which it is found again.
    pub text: String,
    /// Its handle, if it was removed.
    pub removed: Option<u64>,
}

/// For each removed rule that is still missing, in order: its old handle, and the index of the
/// rule in `now` that it goes before.
pub(crate) fn place(old: &[Slot], now: &[String]) -> Vec<(u64, usize)> {
    // The nth rule with some text then is the nth with that text now.
    let found: Vec<Option<usize>> = (old.iter().enumerate())
        .map(|(index, slot)| {
            let nth = old[..index].iter().filter(|earlier| earlier.text == slot.text).count();
            now.iter()
                .enumerate()
                .filter(|(_, text)| **text == slot.text)
                .map(|(position, _)| position)
                .nth(nth)
        })
        .collect();
    let missing = old.iter().enumerate().filter(|(index, _)| found[*index].is_none());
    missing
        .filter_map(|(index, slot)| {
            let before_next = found[index..].iter().find_map(|position| *position);
            let after_previous = || found[..index].iter().rev().find_map(|position| Some((*position)? + 1));
            Some((slot.removed?, before_next.or_else(after_previous).unwrap_or(0)))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a rule; capitals were removed.
    fn restored(old: &str, now: &str) -> String {
        let slot =
            |rule: char| Slot { text: rule.into(), removed: rule.is_uppercase().then_some(rule.into()) };
        let places = place(
            &old.chars().map(slot).collect::<Vec<_>>(),
            &now.chars().map(String::from).collect::<Vec<_>>(),
        );
        let at = |index| {
            places.iter().filter(move |(_, before)| *before == index).map(|(rule, _)| *rule as u8 as char)
        };
        now.chars()
            .enumerate()
            .flat_map(|(index, rule)| at(index).chain([rule]))
            .chain(at(now.len()))
            .collect()
    }

    #[test]
    fn jumps_keep_their_place_among_the_rules_that_remain() {
        for (old, now, expected) in [
            ("Ka", "na", "nKa"),
            ("aK", "an", "aKn"),
            ("aKbLc", "c", "KLc"),
            ("aKb", "", "K"),
            ("K", "n", "Kn"),
            ("aKLb", "aKb", "aKLb"),
            ("aKb", "Kab", "Kab"),
        ] {
            assert_eq!(restored(old, now), expected, "{old} then, {now} now");
        }
    }

    #[test]
    fn an_unchanged_chain_comes_back_as_it_was_and_only_once() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let old: String =
                (0..random.usize(..9)).map(|_| ['a', 'b', 'c', 'K', 'L'][random.usize(..5)]).collect();
            assert_eq!(restored(&old, &old.replace(char::is_uppercase, "")), old);
            assert_eq!(restored(&old, &old), old);
        }
    }
}
