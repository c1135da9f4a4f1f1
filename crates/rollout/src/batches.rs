//! Which nodes move together, and in which order.

use std::collections::BTreeMap;

pub struct Candidate<'a> {
    pub name: &'a str,
    pub pool: &'a str,
    pub is_control_plane: bool,
    /// Its last move failed, so nothing else should move before it has.
    pub has_failed: bool,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub canary: usize,
    pub largest: usize,
    /// Nodes of the selection that have moved already. They stand for the canary.
    pub moved: usize,
}

#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Batch {
    pub is_canary: bool,
    pub nodes: Vec<String>,
}

/// Their places in `candidates`, in the order of moving. Pools take turns, so that a fault of any one shows early.
pub fn ranked(candidates: &[Candidate<'_>]) -> impl Iterator<Item = usize> + use<> {
    let mut seen = BTreeMap::<_, usize>::new();
    let mut ranked = Vec::from_iter(candidates.iter().enumerate().map(|(place, node)| {
        let turn = seen.entry(node.pool).and_modify(|count| *count += 1).or_default();
        (!node.has_failed, node.is_control_plane, *turn, place)
    }));
    ranked.sort();
    ranked.into_iter().map(|(.., place)| place)
}

/// Each batch doubles what has moved.
pub fn plan(candidates: &[Candidate<'_>], sizes: Sizes) -> Vec<Batch> {
    let failed = candidates.iter().filter(|node| node.has_failed).count();
    let (mut names, mut batches) =
        (ranked(candidates).map(|place| candidates[place].name.to_owned()), Vec::new());
    let (mut moved, mut canary) = (sizes.moved, sizes.canary.saturating_sub(sizes.moved).max(failed));
    loop {
        let size = if canary > 0 { canary } else { (2 * moved).clamp(1, sizes.largest) };
        let nodes = Vec::from_iter(names.by_ref().take(size));
        if nodes.is_empty() {
            return batches;
        }
        moved += nodes.len();
        batches.push(Batch { is_canary: std::mem::take(&mut canary) > 0, nodes });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name's first letter is its pool, `c` is the control plane, and `!` marks a failure.
    fn planned(names: &str, canary: usize, largest: usize, moved: usize) -> String {
        let candidates = Vec::from_iter(names.split_whitespace().map(|name| Candidate {
            name,
            pool: &name[..1],
            is_control_plane: name.starts_with('c'),
            has_failed: name.ends_with('!'),
        }));
        let batches = plan(&candidates, Sizes { canary, largest, moved });
        let show =
            |batch: &Batch| format!("{}{}", if batch.is_canary { "*" } else { "" }, batch.nodes.join(" "));
        Vec::from_iter(batches.iter().map(show)).join(" | ")
    }

    #[test]
    fn batches_widen_and_resume() {
        let all = "a1 a2 a3 a4 b1 b2 c1 d1";
        assert_eq!(planned(all, 1, 50, 0), "*a1 | b1 d1 | a2 b2 a3 a4 c1");
        assert_eq!(planned(all, 3, 2, 0), "*a1 b1 d1 | a2 b2 | a3 a4 | c1");
        assert_eq!(planned("a2 a3 a4 a5", 1, 50, 1), "a2 a3 | a4 a5");
        assert_eq!(planned("a2 a3 a4! a5", 1, 50, 9), "*a4! | a2 a3 a5");
        assert_eq!(planned("a1 a2", 0, 50, 0), "a1 | a2");
        assert_eq!(planned("", 1, 50, 0), "");
    }
}
