//! ```text
//! n1 10.200.0.11, pods 10.244.1.0/24 -+
//! n2 10.200.0.12, pods 10.244.2.0/24 -+- a bridge, 10.200.0.1: the control plane and the operator
//! ```

use std::{fs, path::PathBuf};

use super::{Cluster, control};
use crate::{Host, Process, eventually, topology, world::protocol::Place};

/// Each node's name, address and pod range.
fn plan() -> impl Iterator<Item = (&'static str, String, String)> {
    (1..).zip(Cluster::NODES).map(|(n, name)| (name, format!("10.200.0.1{n}"), format!("10.244.{n}.0/24")))
}

#[track_caller]
pub(super) fn connect(outer: &Host) {
    let gateway = control::ADDRESS;
    outer.ip(&format!("link add br0 up type bridge\naddr add {gateway}/24 dev br0\n"));
    for (name, address, pods) in plan() {
        outer.ip(&format!(
            "netns add {name}
             link add {name} up master br0 type veth peer eth0 netns {name}
             route add {pods} via {address}\n"
        ));
        let mut lines = format!(
            "link set lo up
             link set eth0 up
             addr add {address}/24 dev eth0
             route add default via {gateway}\n"
        );
        for (_, address, pods) in plan().filter(|(other, ..)| *other != name) {
            lines += &format!("route add {pods} via {address}\n");
        }
        let node = topology::host(outer, name);
        node.ip(&lines);
        node.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv4.icmp_ratelimit=0");
    }
}

/// Starts each node with its containerd. The kubelets wait for [`start_kubelet`].
#[track_caller]
pub(super) fn boot(outer: &Host) -> Vec<Host> {
    outer.write("cgroup.sh", include_str!("cgroup.sh"));
    outer.write("node.sh", include_str!("node.sh"));
    let lab = outer.dir().file_name().unwrap_or_default().to_string_lossy();
    let boot = |(name, address, pods)| {
        outer.sh(&format!("mkfifo nodes/{name}/start-kubelet"));
        let command = format!(
            "unshare --mount --uts --ipc --pid --fork bash cgroup.sh {lab}/{name} bash node.sh {name} {address} {pods}"
        );
        let init = topology::host(outer, name).spawn_program(name, &command.split(' ').collect::<Vec<_>>());
        let pid = eventually(&format!("{name} has booted"), || {
            assert!(init.is_running(), "{name} did not boot: {}", init.stderr());
            fs::read_to_string(outer.path(&format!("nodes/{name}/pid"))).ok()?.trim().parse().ok()
        });
        init.detach();
        outer.at(Place::Node(pid)).env("NODE_NAME", name).env("STATE_DIR", "/var/lib/proxyshift")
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
    node.sh("echo >nodes/$NODE_NAME/start-kubelet");
}
