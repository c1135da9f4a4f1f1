//! The answer to one of the audit's questions.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Ok,
    Attention,
    /// Everything was read, and the API does not hold the answer.
    Unknown,
    CouldNotLook,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub id: &'static str,
    #[serde(skip)]
    pub title: &'static str,
    #[serde(flatten)]
    pub answer: Conclusion,
}

#[derive(Debug, Serialize)]
pub struct Conclusion {
    pub status: State,
    pub summary: String,
    /// The gravest first.
    pub groups: Vec<Group>,
    pub advice: Option<&'static str>,
}

/// Objects of which the same is true.
#[derive(Debug, PartialEq, Serialize)]
pub struct Group {
    pub id: &'static str,
    pub what: String,
    pub items: Vec<String>,
}

impl Check {
    pub fn new(id: &'static str, title: &'static str, answer: Result<Conclusion, impl Display>) -> Check {
        Check { id, title, answer: answer.unwrap_or_else(|why| Conclusion::new(State::CouldNotLook, why)) }
    }
}

impl Conclusion {
    pub fn new(status: State, summary: impl Display) -> Conclusion {
        Conclusion { status, summary: summary.to_string(), groups: Vec::new(), advice: None }
    }

    /// A group without items is left out.
    pub fn group(
        mut self,
        id: &'static str,
        what: impl Display,
        items: impl IntoIterator<Item = String>,
    ) -> Conclusion {
        let group = Group { id, what: what.to_string(), items: Vec::from_iter(items) };
        self.groups.extend((!group.items.is_empty()).then_some(group));
        self
    }

    pub fn advice(self, advice: &'static str) -> Conclusion {
        Conclusion { advice: Some(advice), ..self }
    }

    /// `id: item, item; id: item`
    #[cfg(test)]
    pub fn outline(&self) -> String {
        let groups = self.groups.iter().map(|group| format!("{}: {}", group.id, group.items.join(", ")));
        Vec::from_iter(groups).join("; ")
    }
}
