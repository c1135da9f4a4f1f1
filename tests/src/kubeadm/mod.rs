//! A two-node cluster as kubeadm makes it, with real kubelets and containerd.

mod control;
mod image;
mod node;
mod workload;

use std::{ops::Deref, thread};

use serde_json::Value;
pub use workload::Workload;

use crate::{
    Host, Kernel, Output, Sandbox, eventually, provision,
    world::{built_program, protocol::Place, vm::Hardware},
};

/// Nodes `n1` (`pool=canary`) and `n2` (`pool=main`), with kubeadm's kube-proxy DaemonSet.
///
/// Dereferences to the operator's [`Host`], which has the administrator's `$KUBECONFIG`, `$REPO`, and
/// kubectl, helm, kubeadm and the built binaries on PATH.
pub struct Cluster {
    operator: Host,
    /// Where the nodes run: beside the operator, or in the VM.
    machine: Host,
    nodes: Vec<Host>,
    _sandbox: Sandbox,
}

impl Cluster {
    pub const NODES: [&str; 2] = ["n1", "n2"];
    /// The image of the binary under test, which both nodes have.
    pub const IMAGE: &str = "proxyshift:0.1.0";
    /// The file that the cluster was made from, within [`Host::dir`].
    pub const KUBEADM_CONFIG: &str = "kubeadm.yaml";

    /// In iptables mode.
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        Self::start(Kernel::Host, "iptables")
    }

    /// Unless this kernel has IPVS, both nodes share one VM, and take minutes to start.
    #[track_caller]
    pub fn in_ipvs_mode() -> Self {
        Self::start(Kernel::WithIpvs, "ipvs")
    }

    #[track_caller]
    fn start(kernel: Kernel, mode: &str) -> Self {
        let programs = provision::node_tools().and_then(|()| provision::cluster());
        let hardware = Hardware { links: 1, cores: 2, gibibytes: 5 };
        let sandbox = match programs.and_then(|programs| Sandbox::start(kernel, hardware, &programs)) {
            Ok(sandbox) => sandbox,
            Err(error) => panic!("{error:#}"),
        };
        let machine = sandbox
            .env("KUBECONFIG", sandbox.path(control::ADMIN_KUBECONFIG))
            .env("REPO", concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        let outer = machine.at(Place::Here);
        node::connect(&outer, &machine);
        let release = control::configure(&outer, mode);
        let server = control::start(&outer);
        let nodes = node::boot(&machine);
        let archives = image::build(&outer, &release);
        let imports: Vec<_> = nodes.iter().map(|node| node::import(node, &archives)).collect();
        control::finish(&outer, server);
        for import in imports {
            import.wait().success();
        }
        nodes.iter().for_each(node::start_kubelet);

        let binary = built_program("proxyshift", "PROXYSHIFT_BIN").expect("the binary under test is built");
        let path = format!("{}:{}", outer.search_path(), binary.parent().unwrap_or(&binary).display());
        let cluster = Self { operator: outer.env("PATH", path), machine, nodes, _sandbox: sandbox };
        cluster.kubeadm_init_addon().success();
        for (node, pool) in Self::NODES.into_iter().zip(["canary", "main"]) {
            eventually(&format!("{node} has joined"), || {
                cluster.kubectl(&format!("label node {node} pool={pool}")).code == 0
            });
        }
        cluster.kubectl("wait nodes --all --for condition=Ready --timeout 120s").success();
        for node in Self::NODES {
            eventually(&format!("kube-proxy on {node} has synced"), || {
                cluster
                    .node(node)
                    .try_sh("iptables-save -t nat | grep -q KUBE-SVC- || grep -q Masq /proc/net/ip_vs")
                    .code
                    == 0
            });
        }
        cluster
    }

    /// A root shell on a node, with its files, processes and network. It has the administrator's
    /// `$KUBECONFIG`, `$NODE_NAME`, and the agent's state directory as `$STATE_DIR`.
    #[track_caller]
    pub fn node(&self, name: &str) -> &Host {
        match Self::NODES.iter().position(|node| *node == name) {
            Some(index) => &self.nodes[index],
            None => panic!("there is no node {name:?}"),
        }
    }

    /// Runs `kubectl ARGS` as the operator, whatever its exit code. `args` are shell words.
    #[track_caller]
    pub fn kubectl(&self, args: &str) -> Output {
        self.try_sh(&format!("exec kubectl {args}"))
    }

    /// `kubectl get ARGS` as JSON, such as `get("node n1")`.
    #[track_caller]
    pub fn get(&self, args: &str) -> Value {
        self.kubectl(&format!("get {args} --output json")).success().json()
    }

    /// Applies a manifest, which may hold several documents.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.run(&["kubectl", "apply", "--server-side", "--filename=-"], manifest).success();
    }

    /// Asks a node's agent for something, such as `check@1`, and gives its status once the phase is final.
    #[track_caller]
    pub fn ask_agent(&self, node: &str, request: &str) -> Value {
        let annotation = format!("proxyshift.dev/request={request}");
        self.run(&["kubectl", "annotate", "--overwrite", "node", node, &annotation], "").success();
        eventually(&format!("the agent on {node} has finished {request}"), || {
            let node = self.get(&format!("node {node}"));
            let status = node["metadata"]["annotations"]["proxyshift.dev/status"].as_str()?;
            let status: Value = serde_json::from_str(status).ok()?;
            (status["request"] == request && status["phase"] != "Running").then_some(status)
        })
    }

    /// How many kube-proxy processes live on a node.
    #[track_caller]
    pub fn kube_proxies(&self, node: &str) -> usize {
        let count = self.node(node).try_sh("pgrep --count --exact --runstates D,R,S,T kube-proxy");
        count.stdout.trim().parse().unwrap_or_else(|_| panic!("expected a count from {count}"))
    }

    /// Applies kube-proxy's add-on from the original file, which resets its ConfigMap too.
    #[track_caller]
    pub fn kubeadm_init_addon(&self) -> Output {
        self.nodes[0]
            .try_sh(r#"kubeadm init phase addon kube-proxy --config kubeadm.yaml --kubeconfig "$KUBECONFIG""#)
    }

    /// Applies kube-proxy's add-on as an upgrade does, from the configuration in the cluster.
    #[track_caller]
    pub fn kubeadm_upgrade_addon(&self) -> Output {
        self.nodes[0].run(&["sh", "-c", include_str!("upgrade-addon.sh")], "")
    }
}

impl Deref for Cluster {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.operator
    }
}

impl Drop for Cluster {
    /// Adds the pods and their logs to what a failing test shows.
    fn drop(&mut self) {
        const DROPS: &str =
            "(conntrack -S; nstat -s | grep -Ei 'drop|err|nor|filter' | xargs) >logs/$NODE_NAME-drops";
        const SCRIPT: &str = r#"
            kubectl get pods --all-namespaces --output wide --request-timeout 5s >logs/pods 2>&1
            for log in nodes/*/log/containers/*.log; do
                node=${log%%/log/*} name=${log##*/}
                cp "$node/log$(readlink "$log" | sed 's|^/var/log||')" "logs/${node#*/}-pod-$name"
            done"#;
        if thread::panicking() {
            // Not `run`: a second panic would end every test.
            for (host, script) in
                self.nodes.iter().map(|node| (node, DROPS)).chain([(&self.operator, SCRIPT)])
            {
                let started = host.start(&["sh", "-c", script], "", None);
                let _ = started.and_then(|(_, mut answers)| answers.next::<Value>());
            }
        }
    }
}
