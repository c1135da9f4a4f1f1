//! ```text
//! n1 10.200.0.11, pods 10.244.1.0/24 -+
//! n2 10.200.0.12, pods 10.244.2.0/24 -+- a bridge, 10.200.0.1: the control plane and the operator
//! ```

use std::{fs, path::PathBuf};

use super::{Cluster, control};
use crate::{Host, Process, eventually, world::protocol::Place};

/// Each node's name, address and pod range.
fn plan() -> impl Iterator<Item = (&'static str, String, String)> {
    (1..).zip(Cluster::NODES).map(|(n, name)| (name, format!("10.200.0.1{n}"), format!("10.244.{n}.0/24")))
}

#[track_caller]
pub(super) fn connect(outer: &Host, machine: &Host) {
    let gateway = control::ADDRESS;
    machine.ip("link add br0 up type bridge\n");
    if machine.in_vm() {
        machine.ip("link set eth1 up master br0\n");
        outer.ip("link set tap1 name br0\nlink set br0 up\n");
    }
    outer.ip(&format!("addr add {gateway}/24 dev br0\n"));
    for (name, address, pods) in plan() {
        machine.ip(&format!(
            "netns add {name}\nlink add {name} up master br0 type veth peer eth0 netns {name}\n"
        ));
        outer.ip(&format!("route add {pods} via {address}\n"));
        let mut lines = format!(
            "link set lo up
             link set eth0 up
             addr add {address}/24 dev eth0
             route add default via {gateway}\n"
        );
        for (_, address, pods) in plan().filter(|(other, ..)| *other != name) {
            lines += &format!("route add {pods} via {address}\n");
        }
        let node = machine.beside(Place::Namespace(name.into()));
        node.ip(&lines);
        node.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv4.icmp_ratelimit=0");
    }
}

/// Starts each node with its containerd. The kubelets wait for [`start_kubelet`].
#[track_caller]
pub(super) fn boot(machine: &Host) -> Vec<Host> {
    machine.write("cgroup.sh", include_str!("cgroup.sh"));
    machine.write("node.sh", include_str!("node.sh"));
    if machine.in_vm() {
        // No init has handed the controllers down, and containerd cannot keep its layers in a shared directory.
        machine.sh(r"mount -t cgroup2 cgroup /sys/fs/cgroup
            sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
            for node in nodes/*; do mount --mkdir -t tmpfs lib $node/lib; done");
    }
    let lab = machine.dir().file_name().unwrap_or_default().to_string_lossy();
    let boot = |(name, address, pods): (&str, _, _)| {
        let command = format!(
            "unshare --mount --uts --ipc --pid --fork bash cgroup.sh {lab}/{name} bash node.sh {name} {address} {pods}"
        );
        let network = machine.beside(Place::Namespace(name.into()));
        let init = network.spawn_program(name, &command.split(' ').collect::<Vec<_>>());
        let pid = eventually(&format!("{name} has booted"), || {
            assert!(init.is_running(), "{name} did not boot: {}", init.stderr());
            fs::read_to_string(machine.path(&format!("nodes/{name}/pid"))).ok()?.trim().parse().ok()
        });
        init.detach();
        machine.beside(Place::Node(pid)).env("NODE_NAME", name).env("STATE_DIR", "/var/lib/proxyshift")
    };
    plan().map(boot).collect()
}

/// Starts to import the archives into a node's containerd.
#[track_caller]
pub(super) fn import(node: &Host, archives: &[PathBuf]) -> Process {
    eventually("containerd answers", || node.try_sh("ctr --connect-timeout 1s version").code == 0);
    let script = r#"for archive; do ctr --namespace k8s.io images import "$archive" >/dev/null; done"#;
    let mut argv = vec!["sh", "-ec", script, "sh"];
    argv.extend(archives.iter().filter_map(|archive| archive.to_str()));
    node.spawn_program("import", &argv)
}

#[track_caller]
pub(super) fn start_kubelet(node: &Host) {
    node.sh("echo >/run/start-kubelet");
}
