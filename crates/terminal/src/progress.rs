//! What a command is waiting for: a bar on a terminal, and elsewhere a line now and then.

use std::{
    sync::Once,
    thread,
    time::{Duration, Instant},
};

use indicatif::ProgressStyle;
use proxyshift_model::printable;

use crate::{Format, PLAIN, page::BAR};

const FIRST_REMINDER: u64 = 10;
const BETWEEN_REMINDERS: u64 = 60;

/// It stays until the next call, or until [`clear`].
pub fn show(format: Format, done: usize, total: usize, text: &str) {
    static STARTED: Once = Once::new();
    if BAR.message().is_empty() {
        BAR.set_style(style("[{bar:20}] {elapsed_precise} {wide_msg}"));
        BAR.reset_elapsed();
    }
    BAR.set_length(total as u64);
    BAR.set_position(done as u64);
    BAR.set_message(printable(text).into_owned());
    STARTED.call_once(|| match BAR.is_hidden() {
        true => _ = thread::Builder::new().spawn(move || remind(format)),
        false => BAR.enable_steady_tick(Duration::from_millis(500)),
    });
}

/// Gives the text that was shown.
pub fn clear() -> String {
    let text = BAR.message();
    if !text.is_empty() {
        BAR.set_style(style(""));
        BAR.set_message("");
        BAR.force_draw();
    }
    text
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

fn remind(format: Format) {
    let (mut shown, mut since, mut due) = (String::new(), Instant::now(), FIRST_REMINDER);
    loop {
        thread::sleep(Duration::from_secs(1));
        let text = BAR.message();
        if text != shown {
            (shown, since, due) = (text, Instant::now(), FIRST_REMINDER);
        } else if !text.is_empty() && since.elapsed().as_secs() >= due {
            format.say(PLAIN, format!("{text} ({due} s so far)"));
            due = (due / BETWEEN_REMINDERS + 1) * BETWEEN_REMINDERS;
        }
    }
}

/// Whether steps show in the bar, and so need no lines of their own.
pub fn has_bar() -> bool {
    !BAR.is_hidden()
}
