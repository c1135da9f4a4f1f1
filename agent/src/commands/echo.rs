use anyhow::Context;
use proxyshift_conformance::Echo;
use proxyshift_model::ECHO_PORT;
use proxyshift_terminal::Exit;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// What it calls itself in its answers
    #[arg(long)]
    name: String,
    #[arg(long, default_value_t = ECHO_PORT)]
    port: u16,
    /// Another port that it may be asked to try
    #[arg(long, value_name = "PORT")]
    relay_port: Vec<u16>,
    /// The one name that it may be asked to resolve
    #[arg(long, value_name = "NAME")]
    dns_name: Option<String>,
}

pub fn run(Args { name, port, relay_port, dns_name }: Args) -> anyhow::Result<Exit> {
    Echo { name, port, relay_ports: relay_port, dns_name }
        .serve()
        .with_context(|| format!("cannot listen on port {port}"))?;
    Ok(Exit::Done)
}
