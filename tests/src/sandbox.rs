use std::{
    env, fs,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::Result;

use crate::{
    Host, provision,
    world::{
        World,
        protocol::Place,
        slot,
        vm::{self, Hardware},
    },
};

/// Which kernel the node runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// This machine's.
    Host,
    /// This machine's if it has IPVS, else Debian's.
    WithIpvs,
    /// Debian's, under QEMU.
    Debian,
}

/// What kube-proxy 1.34.3 programmed, in both IP families, for the Services of [`crate::Service::rich`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    /// Chains and nfacct counters.
    Iptables,
    Nftables,
    /// Chains, ipsets, virtual servers and `kube-ipvs0`. Needs [`Kernel::WithIpvs`].
    Ipvs,
    /// The chains and ipsets of ipvs mode alone, which any kernel takes.
    IpvsRules,
}

/// The path of a file in `tests/fixtures`, valid in every host too.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// One empty node with its own network, processes, `/run` and state directory. Dereferences to its [`Host`].
pub struct Sandbox {
    pub(crate) node: Host,
}

impl Sandbox {
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        Self::on(Kernel::Host)
    }

    /// A sandbox that has IPVS and dummy links.
    #[track_caller]
    pub fn with_ipvs() -> Self {
        Self::on(Kernel::WithIpvs)
    }

    #[track_caller]
    pub fn on(kernel: Kernel) -> Self {
        match Self::start(kernel, Hardware::SMALL, &[]) {
            Ok(sandbox) => sandbox,
            Err(error) => panic!("{error:#}"),
        }
    }

    /// `hardware` is for a VM, if one is needed; `programs` are put on PATH, and need a slot to run.
    pub(crate) fn start(kernel: Kernel, hardware: Hardware, programs: &[PathBuf]) -> Result<Self> {
        provision::node_tools()?;
        let in_vm = kernel == Kernel::Debian || kernel == Kernel::WithIpvs && !provision::host_has_ipvs();
        // An emulated cluster that shares the machine is too slow to start a pod.
        let is_alone = in_vm && hardware.cores > 1;
        let slot = (in_vm || !programs.is_empty()).then(|| slot::take(is_alone)).transpose()?;
        let world = World::new(slot)?;
        world.add_own_programs(in_vm)?;
        for program in programs {
            std::os::unix::fs::symlink(
                program,
                world.dir.join("bin").join(program.file_name().unwrap_or_default()),
            )?;
        }
        let outer = Host::new(Arc::new(world));
        outer.ip("link set lo up\n");
        if !in_vm {
            return Ok(Self { node: outer });
        }
        vm::boot(&outer, hardware)?;
        let modules = format!("-d {}", outer.path("bin/kernel").display());
        Ok(Self { node: outer.at(Place::Guest(Box::new(Place::Here))).env("MODPROBE_OPTIONS", modules) })
    }
}

impl Host {
    /// Adds a capture to what the kernel holds, with its chains in this host's [`Host::backend`].
    #[track_caller]
    pub fn load(&self, capture: Capture) {
        let chains = |mode: &str| {
            format!("iptables-restore -n <rich-{mode}.iptables; ip6tables-restore -n <rich-{mode}.ip6tables")
        };
        let ipvs_rules = format!("ipset -exist restore <rich-ipvs.ipset; {}", chains("ipvs"));
        let script = match capture {
            Capture::Iptables => format!(
                "for name in ct_state_invalid_dropped_pkts localhost_nps_accepted_pkts; do
                     nfacct get $name >/dev/null 2>&1 || nfacct add $name
                 done; {}",
                chains("iptables")
            ),
            Capture::Nftables => "nft -f rich-nftables.nft".into(),
            Capture::IpvsRules => ipvs_rules,
            Capture::Ipvs => format!("{ipvs_rules}; ipvsadm -R <rich-ipvs.ipvsadm; ip -batch rich-ipvs.ip"),
        };
        self.sh(&format!("cd \"$FIXTURES\"; {script}"));
    }
}

impl Deref for Sandbox {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.node
    }
}

impl Drop for Sandbox {
    /// A failing test shows how each log ends, since the files go with the sandbox.
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let lines = env::var("LAB_LOG_LINES").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(12);
        let entries = fs::read_dir(self.path("logs")).into_iter().flatten().flatten();
        let mut logs: Vec<_> = entries.map(|entry| entry.path()).collect();
        logs.sort();
        for path in logs {
            let bytes = fs::read(&path).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let tail: Vec<_> = text.lines().skip(text.lines().count().saturating_sub(lines)).collect();
            if !tail.is_empty() {
                eprintln!("--- the end of {}\n{}", path.display(), tail.join("\n"));
            }
        }
    }
}
