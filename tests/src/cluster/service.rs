use serde_json::{Value, json};

use crate::{
    Api, NODE_NAME,
    Pod::{self, A, B, Remote},
    net::{TCP_PORT, UDP_PORT},
};

const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// Beyond this, real kube-proxy stalls a whole CPU for minutes.
const MOST_FILLERS: usize = 2000;

/// A Service's port, and the pods' port behind it.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub name: &'static str,
    pub protocol: &'static str,
    pub port: u16,
    pub target: u16,
}

impl Port {
    pub const TCP: Port = Port { name: "http", protocol: "TCP", port: 80, target: TCP_PORT };
    pub const UDP: Port = Port { name: "dns", protocol: "UDP", port: 53, target: UDP_PORT };
    /// Nothing listens behind it.
    pub const SCTP: Port = Port { name: "sig", protocol: "SCTP", port: 9999, target: 9999 };
}

/// A Service in the `default` namespace, with its EndpointSlices.
#[derive(Clone, Debug)]
pub struct Service {
    name: String,
    cluster_ips: Vec<String>,
    ports: Vec<Port>,
    node_port: Option<u16>,
    ingress: Vec<String>,
    spec: Value,
    /// IPv4, then IPv6.
    endpoints: [Value; 2],
}

impl Service {
    /// A ClusterIP Service on TCP port 80.
    pub fn new(name: &str, cluster_ip: &str, pods: &[Pod]) -> Self {
        Self {
            name: name.into(),
            cluster_ips: vec![cluster_ip.into()],
            ports: vec![Port::TCP],
            node_port: None,
            ingress: Vec::new(),
            spec: json!({}),
            endpoints: endpoints(pods),
        }
    }

    pub fn ports(self, ports: &[Port]) -> Self {
        Self { ports: ports.into(), ..self }
    }

    /// Adds an IPv6 address: `fd00:96::N` for `10.96.0.N`.
    pub fn dual_stack(mut self) -> Self {
        let last = self.cluster_ips[0].rsplit('.').next().unwrap_or_default();
        self.cluster_ips.push(format!("fd00:96::{last}"));
        self.spec(json!({"ipFamilyPolicy": "RequireDualStack"}))
    }

    /// Further ports get the numbers that follow.
    pub fn node_port(self, port: u16) -> Self {
        Self { node_port: Some(port), ..self }.spec(json!({"type": "NodePort"}))
    }

    pub fn load_balancer(self, node_port: u16, addresses: &[&str]) -> Self {
        let ingress = addresses.iter().map(|address| address.to_string()).collect();
        Self { ingress, ..self }.node_port(node_port).spec(json!({"type": "LoadBalancer"}))
    }

    /// In place of its pods: an endpoint that is no pod of the lab's, on another node.
    pub fn endpoint(mut self, address: &str) -> Self {
        self.endpoints[usize::from(address.contains(':'))] = json!([endpoint(address, false)]);
        self
    }

    /// Sets more fields of its spec.
    pub fn spec(mut self, fields: Value) -> Self {
        for (key, value) in fields.as_object().expect("a spec is an object") {
            self.spec[key] = value.clone();
        }
        self
    }

    /// `probe`: TCP 10.96.0.100:80 and UDP 10.96.0.100:53, to pods a and b.
    pub fn probe() -> Self {
        Self::new("probe", "10.96.0.100", &[A, B]).ports(&[Port::TCP, Port::UDP])
    }

    /// One Service of every shape that kube-proxy treats differently, at 10.96.0.10 to 10.96.0.26.
    pub fn rich() -> Vec<Self> {
        let new = |name, last: u8, pods: &[Pod]| Self::new(name, &format!("10.96.0.{last}"), pods);
        let local = |port: u16| json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": port});
        let ranges = |second: &str| json!({"loadBalancerSourceRanges": ["192.168.50.0/24", second]});
        let internal = || json!({"internalTrafficPolicy": "Local"});
        let sticky = || json!({"sessionAffinity": "ClientIP"});
        vec![
            new("dns", 10, &[A, B]).ports(&[Port::UDP, Port { name: "dns-tcp", port: 53, ..Port::TCP }]),
            new("clusterip", 11, &[A, B, Remote]),
            new("single", 12, &[A]),
            new("nodeport", 13, &[A, B]).node_port(30080),
            new("nodeport-remote", 14, &[Remote]).node_port(30081),
            new("lb-ranges", 15, &[A, Remote])
                .load_balancer(30082, &["192.0.2.15"])
                .spec(ranges("203.0.113.0/25")),
            new("external-ip", 16, &[A, B]).spec(json!({"externalIPs": ["198.51.100.16"]})),
            new("etp-local", 17, &[A, Remote]).load_balancer(30083, &["192.0.2.17"]).spec(local(32000)),
            new("etp-local-none", 18, &[Remote]).load_balancer(30084, &["192.0.2.18"]).spec(local(32001)),
            new("itp-local", 19, &[A, Remote]).spec(internal()),
            new("itp-local-none", 20, &[Remote]).spec(internal()),
            new("affinity", 21, &[A, B, Remote])
                .spec(sticky())
                .spec(json!({"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 600}}})),
            new("no-endpoints", 22, &[])
                .load_balancer(30085, &["192.0.2.22"])
                .spec(json!({"externalIPs": ["198.51.100.22"]})),
            new("udp-nodeport", 23, &[A, B]).ports(&[Port::UDP]).node_port(30053),
            new("sctp", 24, &[A, B]).ports(&[Port::SCTP]).node_port(30099),
            new("dual", 25, &[A, B, Remote])
                .dual_stack()
                .load_balancer(30086, &["192.0.2.25", "2001:db8::25"])
                .spec(ranges("fd00:50::/64")),
            new("dual-affinity", 26, &[A, B]).ports(&[Port::TCP, Port::UDP]).dual_stack().spec(sticky()),
            Self::new("headless", "None", &[A, B]),
        ]
    }

    /// `count` Services from 10.96.1.1 up, each with 5 endpoints that do not exist.
    #[track_caller]
    pub fn fillers(count: usize) -> Vec<Self> {
        assert!(count <= MOST_FILLERS, "{count} Services are more than the lab's limit of {MOST_FILLERS}");
        Self::fillers_for_benchmark(count)
    }

    /// Without the limit, for a run that has the machine to itself.
    pub(crate) fn fillers_for_benchmark(count: usize) -> Vec<Self> {
        let address = |n: usize| format!("10.244.{}.{}", 2 + n / 250, 2 + n % 250);
        let filler = |n: usize| {
            let mut service =
                Self::new(&format!("svc-{n}"), &format!("10.96.{}.{}", 1 + n / 250, 1 + n % 250), &[]);
            service.endpoints[0] = (5 * n..5 * n + 5).map(|n| endpoint(&address(n), false)).collect();
            service
        };
        (0..count).map(filler).collect()
    }

    fn object(&self) -> Value {
        let port = |(index, port): (u16, &Port)| {
            let node_port = self.node_port.map(|first| first + index);
            let Port { name, protocol, port, target } = port;
            json!({"name": name, "protocol": protocol, "port": port, "targetPort": target, "nodePort": node_port})
        };
        let mut spec = self.spec.clone();
        spec["clusterIP"] = json!(self.cluster_ips[0]);
        spec["clusterIPs"] = json!(self.cluster_ips);
        spec["ports"] = (0..).zip(&self.ports).map(port).collect();
        json!({"metadata": {"name": self.name}, "spec": spec})
    }

    fn slices(&self) -> impl Iterator<Item = Value> {
        let port = |port: &Port| json!({"name": port.name, "protocol": port.protocol, "port": port.target});
        self.cluster_ips.iter().map(move |address| {
            let (family, endpoints) = if address.contains(':') {
                ("IPv6", &self.endpoints[1])
            } else {
                ("IPv4", &self.endpoints[0])
            };
            json!({
                "metadata": {
                    "name": format!("{}-{}", self.name, family.to_lowercase()),
                    "labels": {"kubernetes.io/service-name": self.name},
                },
                "addressType": family,
                "ports": self.ports.iter().map(port).collect::<Value>(),
                "endpoints": endpoints,
            })
        })
    }
}

fn endpoint(address: &str, local: bool) -> Value {
    json!({"addresses": [address], "conditions": {"ready": true}, "nodeName": if local { NODE_NAME } else { "node2" }})
}

fn endpoints(pods: &[Pod]) -> [Value; 2] {
    [Pod::ipv4, Pod::ipv6]
        .map(|address| pods.iter().map(|&pod| endpoint(address(pod), pod != Remote)).collect())
}

fn slices_of(service: &str) -> String {
    format!("{SLICES}?labelSelector=kubernetes.io/service-name={service}")
}

impl Api {
    /// Creates Services. Like the changes below, it does not wait for kube-proxy.
    #[track_caller]
    pub fn create(&self, services: impl IntoIterator<Item = Service>) {
        let services: Vec<_> = services.into_iter().collect();
        self.batch(services.iter().flat_map(Service::slices).map(|slice| ("POST", SLICES.into(), slice)));
        self.batch(services.iter().map(|service| ("POST", SERVICES.into(), service.object())));
        self.batch(services.iter().filter(|service| !service.ingress.is_empty()).map(|service| {
            let ingress: Value = service.ingress.iter().map(|ip| json!({"ip": ip})).collect();
            let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
            ("PATCH", format!("{SERVICES}/{}/status", service.name), status)
        }));
    }

    #[track_caller]
    pub fn set_endpoints(&self, service: &str, pods: &[Pod]) {
        let slices = self.get(&slices_of(service));
        let slices = slices["items"].as_array().filter(|items| !items.is_empty()).expect("no such Service");
        for slice in slices {
            let name = slice["metadata"]["name"].as_str().unwrap_or_default();
            let family = usize::from(slice["addressType"] == "IPv6");
            self.patch(&format!("{SLICES}/{name}"), json!({"endpoints": endpoints(pods)[family]}));
        }
    }

    /// Deletes a Service and its EndpointSlices.
    #[track_caller]
    pub fn delete_service(&self, service: &str) {
        self.delete(&format!("{SERVICES}/{service}"));
        self.delete(&slices_of(service));
    }
}
