//! One page, with no script and nothing to fetch.

use maud::{DOCTYPE, PreEscaped, html};
use proxyshift_model::printable;

use super::document::{Block, Document, Tone};

const STYLE: &str = include_str!("page.css");

pub fn render(Document { title, verdict, blocks }: &Document) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (printable(title)) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (printable(title)) }
                p #verdict class=[class(verdict.tone)] { (printable(&verdict.text)) }
                @for block in blocks {
                    @match block {
                        Block::Heading(text) => h2 { (printable(text)) },
                        Block::Paragraph(text) => p { (printable(text)) },
                        Block::Table(heading, rows) => div { table {
                            thead { tr { @for name in *heading { th scope="col" { (name) } } } }
                            tbody { @for row in rows {
                                tr { @for cell in row { td class=[class(cell.tone)] { (printable(&cell.text)) } } }
                                "\n"
                            } }
                        } },
                    }
                    "\n"
                }
            }
        }
    };
    page.into_string() + "\n"
}

fn class(tone: Tone) -> Option<&'static str> {
    match tone {
        Tone::Plain => None,
        Tone::Good => Some("good"),
        Tone::Open => Some("open"),
        Tone::Bad => Some("bad"),
    }
}
