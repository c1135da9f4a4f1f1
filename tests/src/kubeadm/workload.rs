use serde_json::{Value, json};

use super::Cluster;
use crate::{Host, eventually, tcp, world::protocol::Place};

/// On each node an echo pod and a client pod. The Service `echo` has both echo pods, at the addresses of
/// [`crate::Traffic::probe`].
pub struct Workload {
    /// The network namespaces of the client pods, in the order of [`Cluster::NODES`].
    pub clients: [Host; 2],
}

impl Cluster {
    /// Starts the workload, and returns once each client has reached both echo pods through the Service.
    #[track_caller]
    pub fn workload(&self) -> Workload {
        let mut items = vec![service()];
        items.extend(Self::NODES.iter().flat_map(|node| [pod("echo", node), pod("client", node)]));
        // No pod is admitted before its account exists.
        eventually("the default account exists", || self.kubectl("get serviceaccount default").code == 0);
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        self.kubectl("wait pods --all --for condition=Ready --timeout 120s").success();

        let clients = Self::NODES.map(|node| {
            let name = format!("client-{node}");
            self.machine
                .sh(&format!("ip netns attach {name} $(pgrep --full '^proxyshift-lab echo {name} ')"));
            let client = self.machine.beside(Place::Namespace(name.clone()));
            for backend in Self::NODES.map(|node| format!("echo-{node}")) {
                eventually(&format!("{name} reaches {backend}"), || {
                    client.ask(tcp("10.96.0.100:80")).backend() == Some(&backend)
                });
            }
            client
        });
        Workload { clients }
    }
}

fn service() -> Value {
    let ports = [
        json!({"name": "tcp", "port": 80, "targetPort": 8080}),
        json!({"name": "udp", "port": 53, "targetPort": 5353, "protocol": "UDP"}),
    ];
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "echo"},
        "spec": {"clusterIP": "10.96.0.100", "selector": {"app": "echo"}, "ports": ports},
    })
}

fn pod(app: &str, node: &str) -> Value {
    let name = format!("{app}-{node}");
    let container = json!({
        "name": app,
        "image": "lab.invalid/echo:1",
        "command": ["proxyshift-lab", "echo", name, "0.0.0.0"],
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [container]},
    })
}
