use proxyshift_preflight::{explain, ids, known_id};
use proxyshift_terminal::{Exit, Format, HEADING, PLAIN};
use serde_json::json;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The finding [default: list them]
    #[arg(value_parser = known_id)]
    id: Option<&'static str>,
}

pub fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    match args.id.and_then(|id| Some((id, explain(id)?))) {
        Some((id, text)) => format.print(
            || json!({ "id": id, "explanation": text }),
            |page| {
                page.line(HEADING, id);
                page.gap();
                text.lines().for_each(|line| page.line(PLAIN, line));
            },
        ),
        None => format.print(
            || json!({ "ids": ids().collect::<Vec<_>>() }),
            |page| ids().for_each(|id| page.line(PLAIN, id)),
        ),
    }
    Ok(Exit::Done)
}
