//! What must hold for any rules and any Services, tried on generated ones. `LAB_SEED=N` repeats one case.

mod firewalls;
mod rules;
mod services;

use fastrand::Rng;

/// A generator for each seed. A failing test's output ends with the seed that it was at.
fn cases(quick: u64) -> impl Iterator<Item = Rng> {
    proxyshift_lab::seeds(quick).inspect(|seed| println!("LAB_SEED={seed}")).map(Rng::with_seed)
}

fn pick<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

fn one_in(rng: &mut Rng, chances: u8) -> bool {
    rng.u8(..chances) == 0
}
