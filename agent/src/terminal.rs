//! Output for people and for programs. Colour reaches only a terminal, and honours `NO_COLOR`.

use std::{fmt::Display, io::Write};

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};
use proxyshift_model::printable;
use serde_json::{Value, json};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const HEADING: Style = Style::new().bold();
pub const PLAIN: Style = Style::new();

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
                page.0 = format!("{object:#}\n");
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

/// Lines of text. Whatever is put in stays text: it cannot steer the terminal.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, style: Style, text: impl Display) {
        self.0 += &format!("{style}{}{style:#}\n", printable(&text.to_string()));
    }

    pub fn gap(&mut self) {
        self.0.push('\n');
    }

    /// Aligned columns. An empty heading makes a table without one.
    pub fn table<const N: usize>(
        &mut self,
        heading: [&str; N],
        rows: impl IntoIterator<Item = (Style, [String; N])>,
    ) {
        let heading =
            heading.iter().any(|name| !name.is_empty()).then(|| (HEADING, heading.map(str::to_owned)));
        let (mut table, mut styles) = (Table::new(), Vec::new());
        for (style, cells) in heading.into_iter().chain(rows) {
            table.add_row(cells.iter().map(|cell| printable(cell)));
            styles.push(style);
        }
        table
            .load_style(presets::NOTHING)
            .column_iter_mut()
            .for_each(|column| _ = column.set_padding((0, 3)));
        table.lines().zip(styles).for_each(|(line, style)| self.line(style, line.trim_end()));
    }

    /// On standard error, for when standard output is a program's.
    pub fn show_aside(self) {
        let _ = anstream::stderr().write_all(self.0.as_bytes());
    }

    pub fn show(self) {
        // A reader that has gone, such as `head`, is no reason to fail.
        let _ = anstream::stdout().write_all(self.0.as_bytes());
    }
}
