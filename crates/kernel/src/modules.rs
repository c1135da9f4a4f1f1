//! Tells whether a subsystem is in the kernel without asking it, since asking loads its module.

use std::{fs, path::Path};

pub(crate) struct Modules {
    loaded: Option<String>,
    built_in: Option<String>,
}

impl Modules {
    pub fn read(host_root: &Path) -> Modules {
        let built_in = nix::sys::utsname::uname().ok().and_then(|system| {
            let list = |directory| host_root.join(directory).join(system.release()).join("modules.builtin");
            // `/lib` may be an absolute link, which would lead out of the host's root.
            ["usr/lib/modules", "lib/modules"]
                .into_iter()
                .find_map(|directory| fs::read_to_string(list(directory)).ok())
        });
        Modules { loaded: fs::read_to_string("/proc/modules").ok(), built_in }
    }

    /// True only when both lists can be read and neither has it. It can then hold no objects.
    pub fn lacks(&self, module: &str) -> bool {
        let (Some(loaded), Some(built_in)) = (&self.loaded, &self.built_in) else { return false };
        !loaded.lines().any(|line| line.split(' ').next() == Some(module))
            && !built_in.lines().any(|line| Path::new(line).file_stem().is_some_and(|stem| stem == module))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_is_lacking_only_on_the_evidence_of_both_lists() {
        let loaded = Some("ip_set_hash_ip 49152 1 - Live 0x0\nnf_tables 303104 0 - Live 0x0\n".to_owned());
        let built_in = Some("kernel/net/netfilter/nfnetlink_acct.ko\n".to_owned());
        let modules = Modules { loaded: loaded.clone(), built_in };
        assert_eq!(
            ["nf_tables", "nfnetlink_acct", "ip_set"].map(|name| modules.lacks(name)),
            [false, false, true]
        );
        assert!(!Modules { loaded, built_in: None }.lacks("ip_set"));
    }
}
