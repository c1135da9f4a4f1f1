//! Output for people and for programs.

use proxyshift_model::printable;
pub use proxyshift_terminal::{BAD, GOOD, HEADING, PLAIN, Page, Style, WARN};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "text")]
    Table,
    Json,
    Junit,
}

impl Format {
    pub fn print(self, json: impl FnOnce() -> Value, text: impl FnOnce(&mut Page)) {
        let mut page = Page::default();
        match self {
            Format::Table | Format::Junit => text(&mut page),
            Format::Json => {
                let mut object = json();
                object["schema"] = json!(1);
                page = Page::verbatim(format!("{object:#}\n"));
            }
        }
        page.show();
    }

    pub fn error(self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        anstream::eprintln!("{BAD}proxyshift:{BAD:#} {}", printable(&message));
        self.print(|| json!({ "error": message }), |_| {});
    }
}
