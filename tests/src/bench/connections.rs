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
    // In turns, since a shared machine's speed drifts by more than they differ.
    let rows = |ways: &[(&str, &str)]| {
        let mut times = vec![Vec::new(); ways.len()];
        for (index, (_, script)) in (0..RUNS).flat_map(|_| ways.iter().enumerate()) {
            node.sh(&format!("{script}\nconntrack -F"));
            times[index].push(Cost::of(&stage.client, &format!("proxyshift-lab connect {REFUSING}")).cpu);
        }
        for ((through, _), mut times) in ways.iter().zip(times) {
            times.sort();
            let [least, median] = [0, RUNS / 2].map(|rank| (times[rank] / CONNECTIONS).as_secs_f64() * 1e6);
            println!("| {} | {through} | {median:.1} | {least:.1} |", stage.services);
        }
    };
    println!("| Services | Through | CPU µs a connection | At least |\n|---|---|---|---|");
    rows(&[("kube-proxy's rules", "")]);
    let armed = node.spawn_proxyshift("migrate --to iptables");
    eventually_within(Duration::from_secs(120), "the node is armed", || {
        assert!(armed.is_running(), "{}{}", armed.stdout(), armed.stderr());
        armed.stdout().contains("The node is armed")
    });
    // Stopped, it does not write the standby again.
    armed.signal(Signal::SIGSTOP);
    node.sh("nft delete table ip proxyshift");
    rows(&[("those, and the witness", "")]);
    armed.kill();
    eventually("the guard serves", || node.sh("nft list tables").contains("ip proxyshift\n"));
    // Dormant, not deleted: a large kube-proxy takes minutes to write it again.
    let [on, off] =
        ["", "flags dormant;"].map(|flags| move |table| format!("nft 'add table ip {table} {{ {flags} }}';"));
    let both = on("kube-proxy") + &on("proxyshift");
    node.sh("pkill -STOP -f '^proxyshift guard'");
    rows(&[
        ("kube-proxy's rules", &(on("kube-proxy") + &off("proxyshift"))),
        ("the standby alone", &(on("proxyshift") + &off("kube-proxy"))),
        ("the standby, in front of kube-proxy's", &both),
    ]);
    node.sh("pkill -CONT -f '^proxyshift guard'");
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
