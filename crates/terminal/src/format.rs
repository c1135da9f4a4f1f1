use std::fmt::Display;

use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use serde_json::{Value, json};

use crate::{BAD, Page, Style};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "text")]
    Table,
    Wide,
    Json,
    Yaml,
    #[value(alias = "md")]
    Markdown,
    Html,
    Junit,
}

impl Format {
    /// For an argument that takes only some.
    pub fn parser(allowed: &'static [Format]) -> impl TypedValueParser<Value = Format> {
        PossibleValuesParser::new(allowed.iter().filter_map(Format::to_possible_value))
            .try_map(|name| Format::from_str(&name, true))
    }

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

    pub fn error(self, program: &str, error: impl Display) {
        let (message, mut page) = (format!("{error:#}"), Page::default());
        page.line(BAD, format!("{program}: {message}"));
        page.show_aside();
        self.print(|| json!({ "error": message }), |_| {});
    }
}

pub fn yaml(object: &Value) -> String {
    serde_saphyr::to_string(object).expect("every JSON value is YAML")
}
