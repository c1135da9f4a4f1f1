//! What a command prints, and its one question.

use std::{
    fmt::Display,
    io::{self, IsTerminal},
};

use anyhow::{bail, ensure};
use proxyshift_terminal::{BAD, Page, Style};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Wide,
    Json,
    Yaml,
    #[value(alias = "md")]
    Markdown,
    Html,
}

impl Format {
    pub fn is_data(self) -> bool {
        matches!(self, Format::Json | Format::Yaml)
    }

    pub fn print(self, data: impl FnOnce() -> Value, text: impl FnOnce(&mut Page)) {
        if self.is_data() {
            let mut object = data();
            object["schema"] = json!(1);
            return self.print_document(&object);
        }
        let mut page = Page::default();
        text(&mut page);
        page.show();
    }

    /// As YAML, unless JSON was asked for.
    pub fn print_document(self, object: &Value) {
        let text =
            if self == Format::Json { format!("{object:#}\n") } else { format!("---\n{}", yaml(object)) };
        Page::verbatim(text).show();
    }

    /// A line of progress. It stays out of the way of JSON and YAML.
    pub fn say(self, style: Style, text: impl Display) {
        let mut page = Page::default();
        page.line(style, text);
        self.show(page);
    }

    pub fn show(self, page: Page) {
        if self.is_data() { page.show_aside() } else { page.show() }
    }

    pub fn error(self, error: &anyhow::Error) {
        let (message, mut page) = (format!("{error:#}"), Page::default());
        page.line(BAD, format!("kubectl proxyshift: {message}"));
        page.show_aside();
        self.print(|| json!({ "error": message }), |_| {});
    }
}

pub fn yaml(object: &Value) -> String {
    serde_saphyr::to_string(object).expect("every JSON value is YAML")
}

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Consent {
    /// Show what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    pub fn ask(self, question: &str) -> anyhow::Result<()> {
        if self.yes {
            return Ok(());
        }
        anstream::eprint!("{} [y/N] ", proxyshift_model::printable(question));
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer)? == 0 && !io::stdin().is_terminal() {
            anstream::eprintln!();
            bail!("nothing was changed, as nobody answered: give --yes");
        }
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
        Ok(())
    }
}
