//! What a new connection costs on its way through the standby, and through kube-proxy's nftables rules.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};

use super::{
    cost::Cost,
    stage::{REFUSING, Rules, Stage},
};
use crate::{Signal, eventually, eventually_within};

const CONNECTIONS: u32 = 20_000;
const RUNS: usize = 15;

pub(super) fn compare(stage: &Stage) {
    let node = stage.serve(Rules::Nftables);
    let row = |through: &str| {
        let cost = Cost::median(RUNS, || {
            node.sh("conntrack -F");
            Cost::of(&stage.client, &format!("proxyshift-lab connect {REFUSING}"))
        });
        println!("| {} | {through} | {:.1} |", stage.services, (cost.cpu / CONNECTIONS).as_secs_f64() * 1e6);
    };
    println!("| Services | Through | CPU µs a connection |\n|---|---|---|");
    row("kube-proxy's rules");
    let armed = node.spawn_proxyshift("migrate --to iptables");
    eventually_within(Duration::from_secs(120), "the node is armed", || {
        assert!(armed.is_running(), "{}{}", armed.stdout(), armed.stderr());
        armed.stdout().contains("The node is armed")
    });
    // Stopped, it does not write the standby again.
    armed.signal(Signal::SIGSTOP);
    node.sh("nft delete table ip proxyshift");
    row("those, and the witness");
    armed.kill();
    eventually("the guard serves", || node.sh("nft list tables").contains("ip proxyshift\n"));
    row("the standby, in front of those");
    // Dormant, not deleted: a large kube-proxy takes minutes to write it again.
    node.sh("nft 'add table ip kube-proxy { flags dormant; }'");
    row("the standby alone");
    node.sh("nft add table ip kube-proxy");
    node.proxyshift("abort").success();
}

/// Runs in a pod. The kernel forwards each SYN and its reset inside the call, so all is this process's time.
pub(crate) fn connect(to: SocketAddr) -> Result<()> {
    for _ in 0..CONNECTIONS {
        let outcome = TcpStream::connect(to).map(drop).map_err(|error| error.kind());
        ensure!(outcome == Err(ErrorKind::ConnectionRefused), "{to} answered {outcome:?}");
    }
    Ok(())
}
