use std::{
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde_json::json;

use crate::{Host, NODE_IP, NODE_NAME, Process, eventually};

pub(super) const ADMIN_TOKEN: &str = "admin";
pub(super) const CERTIFICATE: &str = "pki/apiserver.crt";

const FLAGS: &str = "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=pki
    --advertise-address=192.168.50.1 --token-auth-file=tokens --client-ca-file=clients.crt --authorization-mode=RBAC --allow-privileged
    --enable-priority-and-fairness=false --service-cluster-ip-range=10.96.0.0/16,fd00:96::/112
    --service-account-issuer=lab --service-account-key-file=sa.key --service-account-signing-key-file=sa.key";

/// etcd and a real API server with RBAC, holding one Node. No controller or kubelet runs.
pub struct Api {
    pub(super) host: Host,
    server: Mutex<Option<Process>>,
    _etcd: Process,
}

impl Api {
    pub const URL: &str = "https://192.168.50.1:6443";
    pub(crate) const ADMIN_KUBECONFIG: &str = "admin.kubeconfig";
    pub(crate) const PROXY_KUBECONFIG: &str = "kube-proxy.kubeconfig";

    pub(crate) fn launch(host: &Host) -> Self {
        // With the default timing, a lone member waits a second before it elects itself.
        let etcd = "etcd --data-dir=/run/etcd --heartbeat-interval=20 --election-timeout=100";
        let etcd = host.spawn_program("etcd", &etcd.split(' ').collect::<Vec<_>>());
        host.sh("openssl ecparam -name prime256v1 -genkey -noout -out sa.key
                 openssl req -x509 -key sa.key -subj /CN=clients -out clients.crt");
        host.write("tokens", format!("{ADMIN_TOKEN},admin,1,system:masters\nproxy,system:kube-proxy,2\n"));
        let api = Self { host: host.clone(), server: Mutex::default(), _etcd: etcd };
        api.write_kubeconfig(Self::ADMIN_KUBECONFIG, ADMIN_TOKEN);
        api.write_kubeconfig(Self::PROXY_KUBECONFIG, "proxy");
        api.start();
        eventually("the default namespace exists", || {
            api.request("GET", "/api/v1/namespaces/default", None).ok()
        });
        let addresses =
            [NODE_IP, "fd00:50::10"].map(|address| json!({"type": "InternalIP", "address": address}));
        let node = json!({
            "metadata": {"name": NODE_NAME},
            "spec": {"podCIDR": "10.244.0.0/24", "podCIDRs": ["10.244.0.0/24", "fd00:244::/64"]},
            "status": {"addresses": addresses},
        });
        api.post("/api/v1/nodes", node);
        api
    }

    fn server(&self) -> MutexGuard<'_, Option<Process>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Kills the API server. etcd keeps the objects.
    pub fn stop(&self) {
        self.server().take();
    }

    /// Starts the API server anew, and waits until it is ready.
    #[track_caller]
    pub fn start(&self) {
        self.stop();
        let server = self.host.spawn_program("kube-apiserver", &FLAGS.split_whitespace().collect::<Vec<_>>());
        eventually("the API server is ready", || {
            assert!(server.is_running(), "the API server ended");
            self.request("GET", "/readyz", None).ok()
        });
        *self.server() = Some(server);
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.host.path(Self::ADMIN_KUBECONFIG)
    }

    /// A kubeconfig for an existing ServiceAccount. Its token names the lab's Node, as a pod's there would.
    #[track_caller]
    pub fn kubeconfig_for(&self, namespace: &str, account: &str) -> PathBuf {
        let bound = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": NODE_NAME}});
        self.mint(namespace, account, bound)
    }

    /// The same with a token that names no Node.
    #[track_caller]
    pub fn unbound_kubeconfig_for(&self, namespace: &str, account: &str) -> PathBuf {
        self.mint(namespace, account, json!({}))
    }

    #[track_caller]
    fn mint(&self, namespace: &str, account: &str, spec: serde_json::Value) -> PathBuf {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let answer = self.post(&path, json!({"spec": spec}));
        let token = answer["status"]["token"].as_str().expect("a TokenRequest holds a token");
        self.write_kubeconfig(&self.host.world.unique(&format!("{account}.kubeconfig")), token)
    }

    fn write_kubeconfig(&self, name: &str, token: &str) -> PathBuf {
        let cluster = json!({"server": Self::URL, "certificate-authority": self.host.path(CERTIFICATE)});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "users": [{"name": "lab", "user": {"token": token}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        self.host.write(name, format!("{config:#}\n"))
    }
}
