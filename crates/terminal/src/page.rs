//! Lines and tables. Colour reaches only a terminal, and honours `NO_COLOR`.

use std::{fmt::Display, io::Write, sync::LazyLock};

use anstyle::AnsiColor;
pub use anstyle::Style;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use proxyshift_model::printable;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const HEADING: Style = Style::new().bold();
pub const PLAIN: Style = Style::new();

/// The last line of standard error, if that is a terminal. Pages go above it.
pub(crate) static BAR: LazyLock<ProgressBar> = LazyLock::new(|| {
    ProgressBar::no_length().with_style(ProgressStyle::with_template("").expect("the template is valid"))
});

/// Lines of text. Whatever is put in stays text: it cannot steer the terminal.
#[derive(Clone, Default, PartialEq)]
pub struct Page(String);

impl Page {
    /// For a document whose own format escapes outside text.
    pub fn verbatim(text: String) -> Page {
        Page(text)
    }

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
        self.columns(&heading, rows.into_iter().map(|(style, cells)| (style, cells.into())));
    }

    /// A table whose width is known only at run time.
    pub fn columns(&mut self, heading: &[&str], rows: impl IntoIterator<Item = (Style, Vec<String>)>) {
        let named = heading.iter().any(|name| !name.is_empty());
        let heading = named.then(|| (HEADING, heading.iter().map(|name| name.to_string()).collect()));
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
        let _ = BAR.suspend(|| anstream::stderr().write_all(self.0.as_bytes()));
    }

    pub fn show(self) {
        // A reader that has gone, such as `head`, is no reason to fail.
        let _ = BAR.suspend(|| anstream::stdout().write_all(self.0.as_bytes()));
    }
}
