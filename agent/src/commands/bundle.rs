use std::{fmt::Write, io::stdout, path::PathBuf};

use anyhow::Context;
use proxyshift_bundle::{Bundle, RECORDING};
use proxyshift_dataplane::Assessment;
use proxyshift_driver::{Host, pending};
use proxyshift_kernel::{Snapshot, features::kernel_release, twin::Network};
use proxyshift_model::{Mode, printable};
use proxyshift_terminal::{Exit, Format, bundle};
use serde_json::json;

use super::{inspect, routes};

pub const EXAMPLES: &str = "\
It holds the node's rules, addresses and routes, and the addresses of its clients. It holds no token or key.

Examples:
  proxyshift bundle worker-1.tar.gz
  proxyshift rehearse --bundle worker-1.tar.gz    on any Linux machine";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The .tar.gz to make, or - for standard output
    file: PathBuf,
}

pub fn run(host: &Host, Args { file }: &Args, format: Format) -> anyhow::Result<Exit> {
    if file.as_os_str() == "-" {
        return Ok(gather(host).write(stdout().lock()).map(|()| Exit::Done)?);
    }
    let (bundle, context) = (gather(host), || format!("cannot write {}", file.display()));
    bundle.save(file).with_context(context)?;
    Ok(bundle::saved(file, bundle.missing(), format))
}

fn gather(host: &Host) -> Bundle {
    let (mut bundle, observation) = (Bundle::default(), host.finder.observe());
    let (host_root, proxy) = (&host.finder.host_root, observation.proxy());
    let mut assessment = Assessment::read(host_root, &observation, &[]);
    let versions = json!({
        "proxyshift": env!("CARGO_PKG_VERSION"),
        "kernel": kernel_release().ok(),
        "architecture": std::env::consts::ARCH,
        "kube_proxy": proxy.and_then(|proxy| proxy.release),
    });
    let configuration = proxy.map(|proxy| {
        let stored = proxy.stored.as_ref();
        let flags = stored.map(|stored| Vec::from_iter(stored.flags.arguments(&[])));
        json!({ "in_force": proxy.config, "flags": flags, "file": stored.map(|stored| &stored.document) })
    });
    for (name, part) in [
        ("versions.json", Ok(versions)),
        ("inspect.json", Ok(inspect::to_json(&observation, &assessment))),
        ("check.json", Ok(json!(host.check(Mode::Nftables, Default::default())))),
        ("services.json", routes::decode(&mut assessment).map(|decoded| routes::to_json(&decoded))),
        ("kube-proxy.json", Ok(json!(configuration))),
        ("journal.json", pending(&host.state).map(|journal| json!(journal)).map_err(Into::into)),
        ("history.json", host.history().map(|history| json!(history)).map_err(Into::into)),
    ] {
        bundle.add_json(name, part);
    }
    bundle.add_text("rules.txt", rules(&assessment.snapshot));
    bundle.add_text("network.txt", network());
    let log =
        proxy.and_then(|proxy| proxyshift_kube_proxy::recent_log(host_root, proxy.process.as_ref()?.pid));
    log.into_iter().for_each(|log| bundle.add_text("kube-proxy.log", anyhow::Ok(log)));
    bundle.add_bytes(RECORDING, recording(host));
    bundle
}

fn recording(host: &Host) -> anyhow::Result<Vec<u8>> {
    let (mut recording, mut bytes) = (host.recording()?, Vec::new());
    recording.rules_mut().for_each(proxyshift_bundle::mask);
    ciborium::into_writer(&recording, &mut bytes)?;
    Ok(bytes)
}

/// Without the chains of single Services, which `services.json` has decoded.
fn rules(snapshot: &Snapshot) -> anyhow::Result<String> {
    let mut text = String::new();
    for table in snapshot.tables() {
        writeln!(text, "{}", table.id)?;
        for (name, chain) in table.chains.iter().filter(|(_, chain)| chain.rules.is_some()) {
            writeln!(
                text,
                "  {}{}",
                printable(name),
                chain.base.map(|base| format!(" {base:?}")).unwrap_or_default()
            )?;
            chain.rules.iter().flatten().try_for_each(|rule| writeln!(text, "    {rule}"))?;
        }
    }
    snapshot.ipvs.items().iter().try_for_each(|server| writeln!(text, "{}", json!(server)))?;
    Ok(text)
}

fn network() -> anyhow::Result<String> {
    let (network, mut text) = (Network::read()?, String::new());
    network.interfaces.iter().try_for_each(|one| writeln!(text, "link {}", json!(one.link)))?;
    network.routes.iter().try_for_each(|route| writeln!(text, "route {}", json!(route)))?;
    Ok(text)
}
