//! `inspect` in ipvs mode. Real kube-proxy would take hours in the VM, so the stock tools write what it would.

use super::cost::Cost;
use crate::{Capture, Host, Sandbox};

const LISTERS: &str = "ipvsadm -Sn; ipset save; ip addr";
/// Only a node's own pods are in `KUBE-LOOP-BACK`.
const LOCAL_PODS: usize = 110;

pub(super) fn compare(services: usize, runs: usize) {
    let node = Sandbox::with_ipvs();
    node.load(Capture::Ipvs);
    let captured: usize = node.sh("ipvsadm -Sn | grep -c ^-A").trim().parse().expect("a number");
    add_services(&node, services);
    let seen = node.proxyshift("inspect").success().stdout.replace(',', "");
    let count = |line: &str| line.split_once(" virtual servers")?.0.rsplit(' ').next()?.parse::<usize>().ok();
    assert_eq!(seen.lines().filter_map(count).sum::<usize>(), captured + services, "{seen}");
    let commands =
        ["proxyshift --state-dir \"$STATE_DIR\" inspect".to_owned(), format!("sh -ec '{LISTERS}'")];
    let [ours, stock] = commands.map(|command| {
        // The emulator translates a program at its first start.
        Cost::of(&node, &command);
        Cost::median(runs, || Cost::of(&node, &command))
    });
    println!(
        "| Services | Rules | Work | CPU ms | Wall ms | MiB | Beside | CPU ms | Wall ms | MiB | CPU ratio |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|");
    println!(
        "| {services} | {} | `inspect` | {} | `{LISTERS}` | {} | {:.2} |",
        if node.in_vm() { "ipvs, emulated" } else { "ipvs" },
        ours.cells(),
        stock.cells(),
        ours.cpu.as_secs_f64() / stock.cpu.as_secs_f64()
    );
}

fn add_services(node: &Host, count: usize) {
    let (mut servers, mut sets, mut addresses) = (String::new(), String::new(), String::new());
    for n in 0..count {
        let ip = format!("10.96.{}.{}", 2 + n / 250, 1 + n % 250);
        servers += &format!("-A -t {ip}:80 -s rr\n");
        sets += &format!("add KUBE-CLUSTER-IP {ip},tcp:80\nadd KUBE-IPVS-IPS {ip}\n");
        addresses += &format!("addr add {ip}/32 dev kube-ipvs0\n");
        for n in 5 * n..5 * n + 5 {
            let pod = format!("10.244.{}.{}", 2 + n / 250, 2 + n % 250);
            servers += &format!("-a -t {ip}:80 -r {pod}:8080 -m -w 1\n");
            if n < LOCAL_PODS {
                sets += &format!("add KUBE-LOOP-BACK {pod},tcp:8080,{pod}\n");
            }
        }
    }
    restore(node, &servers, &sets);
    node.sh(&format!("ip -batch {}", node.write("addresses", addresses).display()));
}

/// Takes lines as `ipvsadm -S` and `ipset save` print them.
pub(super) fn restore(node: &Host, servers: &str, sets: &str) {
    node.write("servers", servers);
    node.write("sets", sets);
    // ipvsadm goes on after a line that fails.
    assert_eq!(node.sh("ipvsadm -R <servers 2>&1; ipset restore <sets"), "");
}
