use std::ops::Deref;

use crate::{
    Api, Host, Kernel, Pod, Sandbox, provision,
    topology::{self, LINKS},
    world::vm::{self, Hardware},
};

/// A dual-stack node with pods, an outside host and a control plane; kube-proxy is not started yet.
///
/// Dereferences to the node's [`Sandbox`]. In every host, `$KUBECONFIG` is the administrator's.
pub struct Lab {
    pub client: Host,
    pub a: Host,
    pub b: Host,
    /// The outside, which also runs the control plane and [`Pod::Remote`].
    pub ext: Host,
    // Before the processes, so that a failure shows their logs as they were.
    sandbox: Sandbox,
    pub api: Api,
}

impl Lab {
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        Self::on(Kernel::Host)
    }

    /// A lab whose node has IPVS and dummy links.
    #[track_caller]
    pub fn with_ipvs() -> Self {
        Self::on(Kernel::WithIpvs)
    }

    #[track_caller]
    pub fn on(kernel: Kernel) -> Self {
        let programs = provision::node_tools().and_then(|()| provision::kubernetes());
        let mut sandbox = match programs.and_then(|programs| {
            Sandbox::start(kernel, Hardware { links: LINKS.len(), ..Hardware::SMALL }, &programs)
        }) {
            Ok(sandbox) => sandbox,
            Err(error) => panic!("{error:#}"),
        };
        sandbox.node = sandbox.env("KUBECONFIG", sandbox.path(Api::ADMIN_KUBECONFIG));
        topology::build(&sandbox);
        let [client, a, b, ext] = ["client", "a", "b", "ext"].map(|name| topology::host(&sandbox, name));
        for (host, pod) in [(&a, Pod::A), (&b, Pod::B), (&ext, Pod::Remote)] {
            host.serve_echo(pod.name(), &[pod.ipv4(), pod.ipv6()]).detach();
        }
        Self { api: Api::launch(&ext), client, a, b, ext, sandbox }
    }

    /// Resets a node that is a VM, and gives it its network again. kube-proxy is not started.
    #[track_caller]
    pub fn reboot(&self) {
        vm::reset(self);
        self.sh("rm -f kube-proxy.pid");
        topology::prepare_node(self);
        topology::connect_node(self);
    }

    /// The node, for lists such as `[&lab.client, lab.node(), &lab.ext]`.
    pub fn node(&self) -> &Host {
        &self.sandbox
    }
}

impl Deref for Lab {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}
