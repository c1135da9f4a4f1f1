//! `cargo lab demo`. Each act builds its own lab and checks every claim that it makes.

mod handover;
mod narrator;
mod residue;

use narrator::Narrator;

struct Act {
    title: &'static str,
    play: fn(&mut Narrator),
}

const ACTS: &[Act] = &[
    Act { title: "A deleted Service that still answers", play: residue::play },
    Act { title: "A change of mode that loses nothing", play: handover::play },
];

/// Panics at the first claim that does not hold.
pub fn demo() {
    let mut narrator = Narrator::default();
    for act in ACTS {
        narrator.act(act.title);
        (act.play)(&mut narrator);
    }
    narrator.finish();
}
