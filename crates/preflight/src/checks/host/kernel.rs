use proxyshift_model::{Finding, Mode, Release, printable};

use super::{Home, home, shown};
use crate::{Facts, facts::host::programs::SKIP_KERNEL_CHECK};

const OLDEST_KERNEL: Release = Release::new(5, 13, 0);
/// Before this, kube-proxy checked the kernel only when told not to.
const VARIABLE_CORRECTED: Release = Release::new(1, 33, 0);

pub(super) fn check(facts: &Facts) -> Finding {
    if facts.target != Mode::Nftables {
        return Finding::pass(format!("{} mode asks for no kernel version", facts.target));
    }
    let name = match &facts.host.kernel {
        Ok(name) => printable(name),
        Err(problem) => return Finding::unknown(problem.to_string()),
    };
    match Release::parse(&name) {
        None => Finding::unknown(format!("the kernel's release, \"{name}\", is not a version")),
        Some(kernel) if kernel >= OLDEST_KERNEL => Finding::pass(format!("kernel {name} is 5.13 or later")),
        Some(_) => older(facts).evidence([format!("the kernel is {name}")]),
    }
}

fn older(facts: &Facts) -> Finding {
    let upgrade = "# Boot a kernel of 5.13 or later.";
    match &facts.trial {
        Ok(trial) if trial.missing.is_empty() => {}
        Ok(_) => {
            return Finding::block("the kernel is older than 5.13, and lacks features of nftables mode")
                .fix(upgrade);
        }
        Err(problem) => {
            return Finding::unknown(format!(
                "the kernel is older than 5.13, and no feature could be tried: {problem}"
            ))
            .fix(upgrade);
        }
    }
    let is_set = match &facts.host.surroundings {
        Some(Err(problem)) => {
            return Finding::unknown(format!("the kernel is older than 5.13, and {problem}"));
        }
        Some(Ok(surroundings)) => surroundings.has_skip_variable,
        None => false,
    };
    let inverted =
        facts.proxy().and_then(|proxy| proxy.release).is_some_and(|release| release < VARIABLE_CORRECTED);
    let refused = "the kernel has every feature, but kube-proxy would delete its rules and then refuse a version before 5.13";
    match (inverted, is_set) {
        (false, true) => Finding::pass(format!(
            "the kernel is older than 5.13, but has every feature, and {SKIP_KERNEL_CHECK} is set"
        )),
        (false, false) => Finding::block(refused).fix(assign(facts, "1")),
        (true, true) => Finding::block(refused)
            .evidence([format!("before 1.33, {SKIP_KERNEL_CHECK} turns the check on")])
            .fix(assign(facts, "")),
        (true, false) => Finding::warn(
            "the kernel is older than 5.13 but has every feature; from 1.33, kube-proxy refuses it",
        )
        .fix(format!("# Set {SKIP_KERNEL_CHECK}=1 for kube-proxy with the upgrade to 1.33, and not before.")),
    }
}

fn assign(facts: &Facts, value: &str) -> String {
    match home(facts) {
        Home::DaemonSet => {
            format!("kubectl -n kube-system set env daemonset/kube-proxy {SKIP_KERNEL_CHECK}={value}")
        }
        Home::Rke2 => format!(
            "# In /etc/rancher/rke2/config.yaml:\nkube-proxy-extra-env: [{SKIP_KERNEL_CHECK}={value}]"
        ),
        Home::StaticPod(path) => format!(
            "# In {}, or whatever writes that:\nenv: [{{name: {SKIP_KERNEL_CHECK}, value: \"{value}\"}}]",
            shown(path)
        ),
        Home::Host => format!(
            "# In the systemd unit that starts kube-proxy:\n[Service]\nEnvironment={SKIP_KERNEL_CHECK}={value}"
        ),
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::features::Feature;
    use proxyshift_model::Severity::*;

    use super::*;
    use crate::facts::{
        Trial,
        host::{kubelet::Manifest, programs::Surroundings, tests::running},
    };

    #[test]
    fn a_static_pod_is_never_told_to_patch_a_daemon_set() {
        for (manifest, words) in [
            (None, "set env daemonset/kube-proxy"),
            (
                Some("/etc/kubernetes/manifests/kube-proxy.manifest"),
                "# In /etc/kubernetes/manifests/kube-proxy.manifest",
            ),
            (Some("/var/lib/rancher/rke2/agent/pod-manifests/kube-proxy.yaml"), "kube-proxy-extra-env"),
        ] {
            let mut facts = Facts::bare(Mode::Nftables, proxyshift_model::Observation::Absent);
            let pod = || Manifest::Pod(serde_json::json!({"metadata": {"name": "kube-proxy"}}));
            facts.host.static_pods.extend(manifest.map(|path| Ok((path.into(), pod()))));
            assert!(assign(&facts, "1").contains(words), "{}", assign(&facts, "1"));
        }
    }

    #[test]
    fn an_old_kernel_is_judged_by_what_works_and_by_the_override() {
        let old = "4.18.0-553.el8_10.x86_64";
        for (kernel, works, release, has_skip_variable, expected) in [
            ("5.13.0", true, "1.34.3", false, Pass),
            ("5.12.19", true, "1.34.3", false, Block),
            (old, true, "1.33.0", true, Pass),
            (old, false, "1.33.0", true, Block),
            (old, true, "1.32.3", true, Block),
            (old, true, "1.32.3", false, Warn),
            ("custom", true, "1.34.3", false, Unknown),
        ] {
            let mut facts = Facts::bare(Mode::Nftables, running(Mode::Iptables, release));
            facts.host.kernel = Ok(kernel.into());
            facts.host.surroundings = Some(Ok(Surroundings { has_skip_variable, ..Surroundings::default() }));
            let missing = Vec::from_iter((!works).then(|| (Feature::DummyLink, String::new())));
            facts.trial = Ok(Trial { missing, ..Trial::default() });
            assert_eq!(check(&facts).status, expected, "{kernel} {release} {has_skip_variable}");
            assert_eq!(check(&Facts { target: Mode::Ipvs, ..facts }).status, Pass);
        }
    }
}
