//! GitHub's Markdown.

use proxyshift_model::printable;

use super::document::{Block, Cell, Document, Tone};

pub fn render(Document { title, verdict, blocks }: &Document) -> String {
    let mut parts = vec![format!("# {}", text(title)), format!("**{}**", text(&verdict.text))];
    parts.extend(blocks.iter().map(|block| match block {
        Block::Heading(heading) => format!("## {}", text(heading)),
        Block::Paragraph(paragraph) => text(paragraph),
        Block::Table(heading, rows) => {
            let head = [heading.join(" | "), vec!["---"; heading.len()].join(" | ")];
            let rows = rows.iter().map(|row| Vec::from_iter(row.iter().map(cell)).join(" | "));
            Vec::from_iter(head.into_iter().chain(rows).map(|row| format!("| {row} |"))).join("\n")
        }
    }));
    parts.join("\n\n") + "\n"
}

fn cell(cell: &Cell) -> String {
    // Parsers disagree on what two backslashes before a bar mean.
    let text = text(&cell.text).replace("\\|", "\\ |").replace('|', "\\|");
    if matches!(cell.tone, Tone::Open | Tone::Bad) && !text.is_empty() { format!("**{text}**") } else { text }
}

/// Anything but plain words becomes a code span. Backslashes would not do: forges make links and mentions
/// of text after they have parsed it.
pub(super) fn text(raw: &str) -> String {
    let text = printable(raw.trim());
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || " ,.;:()/-=+%'…".contains(c));
    if is_plain && !text.contains("//") && !text.to_lowercase().contains("www.") {
        return text.into_owned();
    }
    match text.split(|c| c != '`').map(str::len).max().unwrap_or(0) {
        0 => format!("`{text}`"),
        longest => format!("{0} {text} {0}", "`".repeat(longest + 1)),
    }
}
