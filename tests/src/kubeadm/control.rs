//! The control plane: plain processes, with kubeadm's certificates and kubeconfigs.

use super::Cluster;
use crate::{Host, Process, eventually};

pub(super) const ADDRESS: &str = "10.200.0.1";
pub(super) const ADMIN_KUBECONFIG: &str = "super-admin.conf";

const ETCD: &str = "etcd --data-dir=/run/etcd --heartbeat-interval=20 --election-timeout=100";
const API_SERVER: &str = "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.200.0.1
    --service-cluster-ip-range=10.96.0.0/16 --allow-privileged --authorization-mode=Node,RBAC
    --enable-admission-plugins=NodeRestriction --client-ca-file=pki/ca.crt
    --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key
    --kubelet-preferred-address-types=InternalIP --kubelet-client-certificate=pki/apiserver-kubelet-client.crt
    --kubelet-client-key=pki/apiserver-kubelet-client.key --service-account-issuer=https://kubernetes.default.svc
    --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key";
const CONTROLLERS: &str = "kube-controller-manager --kubeconfig=controller-manager.conf --leader-elect=false
    --secure-port=0 --use-service-account-credentials --root-ca-file=pki/ca.crt --kube-api-qps=200
    --service-account-private-key-file=pki/sa.key --flex-volume-plugin-dir=/run/flex";
const SCHEDULER: &str = "kube-scheduler --kubeconfig=scheduler.conf --leader-elect=false --secure-port=0";

fn spawn(host: &Host, command: &str) -> Process {
    let argv: Vec<_> = command.split_whitespace().collect();
    host.spawn_program(argv[0], &argv)
}

/// Writes kubeadm's file and what it makes from that, and gives the release, such as `v1.34.3`.
#[track_caller]
pub(super) fn configure(host: &Host, mode: &str) -> String {
    let version = host.sh("kubeadm version --output short");
    let release = version.trim().split(['-', '+']).next().unwrap_or_default();
    let config = include_str!("kubeadm.yaml")
        .replace("$RELEASE", release)
        .replace("$ADDRESS", ADDRESS)
        .replace("$MODE", mode)
        .replace("$DIR", &host.dir().to_string_lossy());
    host.write(Cluster::KUBEADM_CONFIG, config);
    host.sh(&format!(
        r#"kubeadm init phase certs all --config kubeadm.yaml
           for user in super-admin controller-manager scheduler; do
               kubeadm init phase kubeconfig $user --config kubeadm.yaml --kubeconfig-dir "$PWD"
           done
           for node in {}; do
               mkdir -p nodes/$node
               kubeadm kubeconfig user --config kubeadm.yaml --client-name system:node:$node --org system:nodes \
                   >nodes/$node/kubelet.conf
           done"#,
        Cluster::NODES.join(" ")
    ));
    release.into()
}

/// Starts etcd and the API server, and gives the latter without waiting for it.
#[track_caller]
pub(super) fn start(host: &Host) -> Process {
    spawn(host, ETCD).detach();
    spawn(host, API_SERVER)
}

/// Waits for the API server, starts the controllers, and stores what `kubeadm init` would.
#[track_caller]
pub(super) fn finish(host: &Host, server: Process) {
    eventually("the API server is ready", || {
        assert!(server.is_running(), "the API server ended");
        host.try_sh("kubectl get --raw /readyz").code == 0
    });
    server.detach();
    spawn(host, CONTROLLERS).detach();
    spawn(host, SCHEDULER).detach();
    // The API server is in this group when it asks a kubelet for logs or exec.
    host.sh(r#"group=kubeadm:cluster-admins
               kubectl create clusterrolebinding $group --clusterrole cluster-admin --group $group
               kubeadm init phase upload-config kubeadm --config kubeadm.yaml --kubeconfig "$KUBECONFIG""#);
}
