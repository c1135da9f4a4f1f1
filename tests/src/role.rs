use std::{net::IpAddr, path::PathBuf};

use anyhow::Result;

use crate::{net, proxy, world};

/// The hidden subcommands of the lab's binary: the programs that a lab runs inside itself.
#[derive(clap::Subcommand)]
pub enum Role {
    #[command(hide = true)]
    Supervise { dir: PathBuf },
    #[command(hide = true)]
    Init { dir: PathBuf },
    #[command(hide = true)]
    Serve { dir: PathBuf },
    #[command(hide = true)]
    ServeGuest,
    #[command(hide = true)]
    Echo { name: String, addresses: Vec<IpAddr> },
    #[command(hide = true)]
    Traffic { json: String },
    #[command(hide = true)]
    Deploy { json: String, wanted: PathBuf },
    #[command(hide = true)]
    RestartProxy {
        dir: PathBuf,
        program: PathBuf,
        config: PathBuf,
        #[arg(env = "PROXYSHIFT_MODE")]
        mode: String,
    },
    #[command(hide = true)]
    StopProxy { dir: PathBuf },
    #[command(hide = true)]
    Connect { to: std::net::SocketAddr },
    #[command(hide = true)]
    Bridge { socket: PathBuf },
    #[command(hide = true)]
    OpenFlows,
    #[command(hide = true)]
    AskFlows { servers: std::num::NonZeroUsize },
    #[command(hide = true)]
    WatchFlows { servers: usize },
    #[command(hide = true)]
    ServeTcpFlows,
    #[command(hide = true)]
    HoldTcpFlows { client: usize, servers: std::num::NonZeroUsize, cue: PathBuf },
    #[command(hide = true)]
    WatchTcpFlows { servers: usize },
    #[command(hide = true)]
    Measure {
        #[arg(required = true)]
        command: Vec<String>,
    },
}

impl Role {
    pub fn run(self) -> Result<()> {
        match self {
            Role::Supervise { dir } => world::supervise(&dir),
            Role::Init { dir } => world::init(&dir),
            Role::Serve { dir } => world::serve(&dir),
            Role::ServeGuest => world::serve_guest(),
            Role::Echo { name, addresses } => net::echo(&name, &addresses),
            Role::Traffic { json } => net::generate(&serde_json::from_str(&json)?),
            Role::Deploy { json, wanted } => net::deploy(&serde_json::from_str(&json)?, &wanted),
            Role::RestartProxy { dir, program, config, mode } => {
                proxy::restart(&dir, &program, &config, &mode)
            }
            Role::Connect { to } => crate::bench::connect(to),
            Role::Bridge { socket } => crate::cluster::bridge(socket),
            Role::OpenFlows => crate::bench::open_flows(),
            Role::AskFlows { servers } => crate::bench::ask_flows(servers.get()),
            Role::WatchFlows { servers } => crate::bench::watch_flows(servers),
            Role::ServeTcpFlows => crate::bench::serve_tcp_flows(),
            Role::HoldTcpFlows { client, servers, cue } => {
                crate::bench::hold_tcp_flows(client, servers.get(), &cue)
            }
            Role::WatchTcpFlows { servers } => crate::bench::watch_tcp_flows(servers),
            Role::Measure { command } => crate::bench::measure(&command),
            Role::StopProxy { dir } => proxy::stop(&dir),
        }
    }
}
