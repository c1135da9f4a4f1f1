//! One module for each command: its arguments, and how its result reads.

pub mod bundle;
pub mod check;
pub mod cleanup;
pub mod controller;
pub mod echo;
pub mod history;
pub mod inspect;
pub mod migrate;
pub mod rehearse;
pub mod restore;
pub mod routes;
pub mod verify;

use ipnet::IpNet;

#[derive(clap::Args, Debug)]
pub struct Exclusions {
    /// Virtual servers in these ranges are never kube-proxy's
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<IpNet>())]
    pub exclude_cidrs: Vec<IpNet>,
}

/// `3 jumps, 77 chains`
fn listed<'a>(counts: impl IntoIterator<Item = (&'a str, usize)>) -> String {
    counts
        .into_iter()
        .map(|(noun, count)| proxyshift_model::counted(count, noun))
        .collect::<Vec<_>>()
        .join(", ")
}
