//! How hard the tests try.

use std::{env, ops::Range};

/// Set by `cargo lab test --long`.
pub const LONG: &str = "LAB_LONG";

pub fn is_long() -> bool {
    env::var_os(LONG).is_some()
}

/// The seeds of a property test: `quick` of them, twenty times as many in a long run, or just `$LAB_SEED`.
pub fn seeds(quick: u64) -> Range<u64> {
    seeds_of(quick, 20 * quick)
}

/// The same, with `long` of them in a long run.
pub fn seeds_of(quick: u64, long: u64) -> Range<u64> {
    let Ok(asked) = env::var("LAB_SEED") else { return 0..if is_long() { long } else { quick } };
    let number =
        |text: &str| -> u64 { text.trim().parse().expect("LAB_SEED is a number, or a range such as 10..20") };
    match asked.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&asked)..number(&asked) + 1,
    }
}
