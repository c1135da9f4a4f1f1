//! The command `explain`.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, TypedValueParser};
use proxyshift_model::{explanations, finding_ids, known_id};
use serde_json::json;

use crate::{Exit, Format, HEADING, PLAIN};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The finding [default: list them]
    #[arg(value_parser = FindingId, hide_possible_values = true)]
    id: Option<&'static str>,
}

/// Takes an id as a waiver does, and lists them all for a shell's completion.
#[derive(Clone)]
struct FindingId;

impl TypedValueParser for FindingId {
    type Value = &'static str;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        known_id.parse_ref(command, arg, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue>>> {
        Some(Box::new(finding_ids().map(PossibleValue::new)))
    }
}

pub fn run(args: &Args, format: Format) -> Exit {
    match explanations().find(|(id, _)| Some(*id) == args.id) {
        Some((id, text)) => format.print(
            || json!({ "id": id, "explanation": text }),
            |page| {
                page.line(HEADING, id);
                page.gap();
                text.lines().for_each(|line| page.line(PLAIN, line));
            },
        ),
        None => format.print(
            || json!({ "ids": Vec::from_iter(finding_ids()) }),
            |page| finding_ids().for_each(|id| page.line(PLAIN, id)),
        ),
    }
    Exit::Done
}
