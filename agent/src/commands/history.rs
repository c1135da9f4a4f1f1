use nix::unistd::{User, getuid};
use proxyshift_driver::Host;
use proxyshift_terminal::{Exit, Format, history};
use serde_json::json;

pub fn run(host: &Host, format: Format) -> anyhow::Result<Exit> {
    let all = host.history()?;
    format.print(|| json!({ "history": all }), |page| history::describe(page, &all));
    Ok(Exit::Done)
}

/// Who runs this command, for the history.
pub fn user() -> String {
    let own =
        || User::from_uid(getuid()).ok().flatten().map_or(format!("user {}", getuid()), |user| user.name);
    format!("{}, on the node", std::env::var("SUDO_USER").unwrap_or_else(|_| own()))
}
