//! Stands in for two kubelets, as far as `verify`'s pods need them. Each pod's real command runs in one of
//! the lab's hosts, and the API is told so.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Lab, NODE_NAME, Output, Pod, Process, eventually_within};

const PODS: &str = "/api/v1/namespaces/proxyshift-verify/pods";
const LONGEST_RUN: std::time::Duration = std::time::Duration::from_secs(180);

pub struct Kubelet<'a> {
    lab: &'a Lab,
    /// By the pod's UID.
    running: BTreeMap<String, Process>,
}

impl<'a> Kubelet<'a> {
    /// Makes the Node Ready and gives it a zone, and adds a second one, which is the outside host and serves DNS.
    #[track_caller]
    pub fn new(lab: &'a Lab) -> Self {
        let own = format!("/api/v1/nodes/{NODE_NAME}");
        lab.api.patch(&own, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "here"}}}));
        lab.api.patch(&format!("{own}/status"), json!({"status": {"conditions": ready()}}));
        lab.api
            .post("/api/v1/nodes", json!({"metadata": {"name": "node2"}, "status": {"conditions": ready()}}));
        // The far pod shares that host's network, but its datagrams must come from its own address.
        lab.ext.sh(&format!(
            "ip route add default via 192.168.50.10 src {} table 7
             ip -6 route add default via fd00:50::10 src {} table 7
             for family in -4 -6; do ip $family rule add ipproto udp sport 19250 table 7; done",
            Pod::Remote.ipv4(),
            Pod::Remote.ipv6()
        ));
        serve_dns(lab);
        Self { lab, running: BTreeMap::new() }
    }

    /// Runs `proxyshift ARGS` on the node, and meanwhile the pods that it makes.
    #[track_caller]
    pub fn proxyshift(&mut self, args: &str) -> Output {
        if self.running.is_empty() {
            // kube-proxy 1.34 can miss the zone that its Node has at its start, and then learns only of a change.
            for zone in ["elsewhere", "here"] {
                let labels = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}});
                self.lab.api.patch(&format!("/api/v1/nodes/{NODE_NAME}"), labels);
            }
        }
        let command = self.lab.spawn_proxyshift(args);
        eventually_within(LONGEST_RUN, "proxyshift to end", || {
            self.sync();
            std::thread::sleep(std::time::Duration::from_millis(300));
            !command.is_running()
        });
        command.wait()
    }

    fn sync(&mut self) {
        let listed = self.lab.api.get(PODS);
        let pods = listed["items"].as_array().expect("a list has items");
        self.running.retain(|uid, _| pods.iter().any(|pod| pod["metadata"]["uid"] == **uid));
        for pod in pods {
            let uid = text(&pod["metadata"]["uid"]);
            if !self.running.contains_key(uid) {
                self.running.insert(uid.to_owned(), self.start(pod));
            }
        }
    }

    fn start(&self, pod: &Value) -> Process {
        let (lab, name) = (self.lab, text(&pod["metadata"]["name"]));
        let of = |pod: Pod| [pod.ipv4(), pod.ipv6()];
        let (host, addresses) = match name.rsplit('-').next() {
            Some("a") => (&lab.a, of(Pod::A)),
            Some("b") => (&lab.b, of(Pod::B)),
            Some("far") => (&lab.ext, of(Pod::Remote)),
            _ => (&lab.ext, ["192.168.50.1", "fd00:50::1"]),
        };
        let container = &pod["spec"]["containers"][0];
        let arguments = container["args"].as_array().expect("the pod has arguments").iter().map(text);
        let enter = "mount --bind resolv.conf /etc/resolv.conf; exec proxyshift \"$@\"";
        let argv: Vec<_> =
            ["unshare", "--mount", "sh", "-ec", enter, "sh"].into_iter().chain(arguments).collect();
        let process = host.spawn_program(name, &argv);
        let port = &container["readinessProbe"]["tcpSocket"]["port"];
        crate::eventually("the pod to listen", || !host.sh(&format!("ss -Hltn sport = {port}")).is_empty());
        let status = json!({"phase": "Running", "conditions": ready(), "podIP": addresses[0], "podIPs": addresses.map(|ip| json!({"ip": ip}))});
        lab.api.patch(&format!("{PODS}/{name}/status"), json!({"status": status}));
        process
    }
}

/// A DNS Service whose server gives pods a and b for any name in the fixtures' namespace.
fn serve_dns(lab: &Lab) {
    let records = [Pod::A, Pod::B].into_iter().flat_map(|pod| [pod.ipv4(), pod.ipv6()]);
    let records: String =
        records.map(|ip| format!(" --address=/proxyshift-verify.svc.cluster.local/{ip}")).collect();
    let server = Pod::Remote.ipv4();
    lab.ext
        .spawn(&format!("exec dnsmasq --no-daemon --conf-file --no-resolv --no-hosts --bind-interfaces --listen-address={server}{records}"))
        .detach();
    lab.write("resolv.conf", "nameserver 10.96.0.10\nsearch cluster.local\noptions ndots:5\n");
    let metadata = json!({"name": "kube-dns", "labels": {"k8s-app": "kube-dns", "kubernetes.io/service-name": "kube-dns"}});
    let ports = json!([{"name": "dns", "protocol": "UDP", "port": 53}]);
    lab.api.post(
        "/api/v1/namespaces/kube-system/services",
        json!({"metadata": metadata, "spec": {"clusterIP": "10.96.0.10", "ports": ports}}),
    );
    lab.api.post(
        "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices",
        json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [server]}]}),
    );
}

fn ready() -> Value {
    json!([{"type": "Ready", "status": "True"}])
}

fn text(value: &Value) -> &str {
    value.as_str().expect("the API gives a string here")
}
