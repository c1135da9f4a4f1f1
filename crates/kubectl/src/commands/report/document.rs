//! A report's content, before it has a format. Every string in it is plain text.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    /// Neither a pass nor a failure.
    Open,
    Bad,
}

#[derive(Debug)]
pub struct Cell {
    pub tone: Tone,
    pub text: String,
}

#[derive(Debug)]
pub enum Block {
    Heading(String),
    /// It begins with our own words, never with outside text.
    Paragraph(String),
    Table(&'static [&'static str], Vec<Vec<Cell>>),
}

#[derive(Debug)]
pub struct Document {
    pub title: String,
    pub verdict: Cell,
    pub blocks: Vec<Block>,
}

impl Tone {
    pub fn cell(self, text: impl ToString) -> Cell {
        Cell { tone: self, text: text.to_string() }
    }
}
