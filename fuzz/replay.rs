//! Lets plain `cargo test` run a fuzz target: on its seeds, and on a fixed series of mutations of them.

use std::{fs, panic, path::Path};

const MUTATIONS: usize = 3000;

/// `entry` says whether it understood its input, which it must for every seed but a `found-*` one.
pub fn replay(target: &str, entry: fn(&[u8]) -> bool) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds").join(target);
    let mut paths: Vec<_> = fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).collect();
    paths.sort();
    let seeds: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    for (path, seed) in paths.iter().zip(&seeds) {
        let is_find = path.file_name().unwrap().to_string_lossy().starts_with("found-");
        assert!(entry(seed) || is_find, "{} is no longer understood", path.display());
    }
    let mut random = fastrand::Rng::with_seed(1);
    for seed in (0..MUTATIONS).map(|round| &seeds[round % seeds.len()]) {
        let mut bytes = seed.clone();
        (0..random.u8(1..5)).for_each(|_| mutate(&mut bytes, &mut random));
        assert!(panic::catch_unwind(|| entry(&bytes)).is_ok(), "on b\"{}\"", bytes.escape_ascii());
    }
}

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let start = random.usize(..=bytes.len());
    let span = start..bytes.len().min(start + random.usize(1..9));
    match random.u8(..8) {
        0 => bytes.truncate(start),
        1 => drop(bytes.drain(span)),
        2 => drop(bytes.splice(start..start, bytes[span].to_vec())),
        3 => bytes[span].fill([0, 0xff, b'9'][random.usize(..3)]),
        _ => bytes[span].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}
