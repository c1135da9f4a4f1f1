//! Real kube-proxy on a lab's node.

use std::{
    fs::{self, File},
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Api, Backend, Lab, NODE_NAME, eventually, eventually_within, provision};

const PID_FILE: &str = "kube-proxy.pid";
const CONFIG: &str = "kube-proxy.yaml";
const LOG: &str = "logs/kube-proxy.log";

/// How to run kube-proxy.
#[derive(Clone, Debug)]
pub struct Proxy {
    mode: String,
    backend: Backend,
    release: Option<String>,
    config: String,
    broken: Vec<String>,
}

impl Proxy {
    /// `iptables`, `ipvs`, `nftables`, or empty for the release's default.
    pub fn mode(mode: &str) -> Self {
        Self {
            mode: mode.into(),
            backend: Backend::Nft,
            release: None,
            config: String::new(),
            broken: Vec::new(),
        }
    }

    /// The iptables that it finds, in place of [`Backend::Nft`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Another release, such as one of [`provision::OLDER_RELEASES`].
    pub fn release(self, release: &str) -> Self {
        Self { release: Some(release.into()), ..self }
    }

    /// More top-level keys for its configuration, as YAML. They replace the lab's own of the same name.
    pub fn config(mut self, yaml: &str) -> Self {
        self.config += &format!("{yaml}\n");
        self
    }

    /// Makes a program, such as `nft` or `modprobe`, fail for this kube-proxy alone.
    pub fn breaking(mut self, program: &str) -> Self {
        self.broken.push(program.into());
        self
    }

    /// Everything but the mode.
    fn configuration(&self, kubeconfig: &Path) -> String {
        // A size for the conntrack table would apply to the whole machine.
        let own = format!(
            "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n\
             hostnameOverride: {NODE_NAME}\nclusterCIDR: 10.244.0.0/16,fd00:244::/32\n\
             clientConnection: {{kubeconfig: {}}}\nconntrack: {{maxPerCore: 0}}\noomScoreAdj: 0\n",
            kubeconfig.display()
        );
        let replaced =
            |line: &str| self.config.lines().any(|extra| extra.split(':').next() == line.split(':').next());
        own.split_inclusive('\n').filter(|line| !replaced(line)).chain([self.config.as_str()]).collect()
    }
}

impl Lab {
    /// Replaces any running kube-proxy, and waits for the new one's first sync.
    #[track_caller]
    pub fn start_proxy(&self, proxy: Proxy) {
        self.spawn_proxy(proxy);
        self.wait_for_proxy();
    }

    /// Replaces any running kube-proxy, without waiting for a sync.
    #[track_caller]
    pub fn spawn_proxy(&self, proxy: Proxy) {
        self.env("PROXYSHIFT_MODE", &proxy.mode).sh(&self.restart_command(proxy));
    }

    /// A shell command for the node that restarts kube-proxy as `proxy` says, but in `$PROXYSHIFT_MODE`. It
    /// returns once the new process is started, detached. It holds no quotes: pass it as `--exec '{command}'`.
    #[track_caller]
    pub fn restart_command(&self, proxy: Proxy) -> String {
        let name = self.world.unique("kube-proxy");
        let config = proxy.configuration(&self.path(Api::PROXY_KUBECONFIG));
        let config = self.write(&format!("{name}/base.yaml"), config);
        let own = self.path(&name);
        let program = match &proxy.release {
            Some(release) => provision::kube_proxy(release).expect("cannot install that kube-proxy"),
            None => self.path("bin/kube-proxy"),
        };
        let links = proxy.broken.iter().map(|name| (Path::new("/bin/false"), name.as_str()));
        for (target, name) in links.chain([(program.as_path(), "kube-proxy")]) {
            symlink(target, own.join(name)).expect("cannot link a program");
        }
        let (own, dir, config) = (own.display(), self.dir().display(), config.display());
        let path = self.backend(proxy.backend).search_path();
        format!("PATH={own}:{path} proxyshift-lab restart-proxy {dir} {own}/kube-proxy {config}")
    }

    /// Waits until kube-proxy has synced each IP family that it runs. Panics at once if it has ended.
    #[track_caller]
    pub fn wait_for_proxy(&self) {
        eventually_within(Duration::from_secs(600), "kube-proxy has synced", || {
            assert!(self.proxy_pid().is_some(), "kube-proxy is not running");
            self.proxy_metrics().is_some_and(|metrics| has_synced(&metrics, &self.proxy_log()))
        });
    }

    /// Whether its log shows the end of a sync, failed or not, in each IP family that it runs.
    pub fn proxy_tried_each_family(&self) -> bool {
        tried_each_family(&self.proxy_log())
    }

    /// Ends kube-proxy, if it runs. Its rules stay.
    #[track_caller]
    pub fn stop_proxy(&self) {
        self.run(&["proxyshift-lab", "stop-proxy", &self.dir().to_string_lossy()], "").success();
    }

    /// The id of the running kube-proxy, as the node sees it.
    pub fn proxy_pid(&self) -> Option<i32> {
        read_pid(self.dir()).filter(|&pid| self.signal(pid, None))
    }

    pub fn proxy_metrics(&self) -> Option<String> {
        self.http_get("http://127.0.0.1:10249/metrics").map(|(_, body)| body)
    }

    /// The log of the latest kube-proxy.
    pub fn proxy_log(&self) -> String {
        fs::read_to_string(self.path(LOG)).unwrap_or_default()
    }
}

fn has_synced(metrics: &str, log: &str) -> bool {
    let is_set = |labels: &str| {
        let series = format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{labels} ");
        metrics.lines().any(|line| line.strip_prefix(&series).is_some_and(|value| value != "0"))
    };
    // Older releases have one series for both families, and one family may sync twice before the other.
    each_family(log, |family| is_set(&format!("{{ip_family=\"{family}\"}}")))
        || is_set("") && tried_each_family(log)
}

fn tried_each_family(log: &str) -> bool {
    each_family(log, |family| log.contains(&format!("\"SyncProxyRules complete\" ipFamily=\"{family}\"")))
}

fn each_family(log: &str, holds: impl Fn(&str) -> bool) -> bool {
    let running = if log.contains("in single-stack mode") { 1 } else { 2 };
    ["IPv4", "IPv6"].into_iter().filter(|family| holds(family)).count() >= running
}

fn read_pid(dir: &Path) -> Option<i32> {
    fs::read_to_string(dir.join(PID_FILE)).ok()?.parse().ok()
}

/// Runs inside the node.
pub(crate) fn stop(dir: &Path) -> Result<()> {
    if let Some(pid) = read_pid(dir).map(Pid::from_raw) {
        let _ = kill(pid, Signal::SIGTERM);
        // A test may have paused it.
        let _ = kill(pid, Signal::SIGCONT);
        eventually("kube-proxy has ended", || kill(pid, None).is_err());
        fs::remove_file(dir.join(PID_FILE))?;
    }
    Ok(())
}

/// Runs inside the node.
pub(crate) fn restart(dir: &Path, program: &Path, base: &Path, mode: &str) -> Result<()> {
    stop(dir)?;
    let config = dir.join(CONFIG);
    fs::write(&config, format!("{}mode: {mode:?}\n", fs::read_to_string(base)?))?;
    let log = File::create(dir.join(LOG))?;
    let mut command = Command::new(program);
    command.arg("--config").arg(config).arg("-v2").process_group(0);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let pid = command.spawn().with_context(|| format!("cannot start {}", program.display()))?.id();
    Ok(fs::write(dir.join(PID_FILE), pid.to_string())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_syncs_of_one_family_do_not_stand_for_the_other() {
        let gauge = |sample| format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds{sample}\n");
        let [shared, unset] = [" 1.8e+09", " 0"].map(gauge);
        let [gauge4, gauge6] = ["{ip_family=\"IPv4\"} 1.8e+09", "{ip_family=\"IPv6\"} 1.8e+09"].map(gauge);
        let [log4, log6] =
            ["IPv4", "IPv6"].map(|family| format!("\"SyncProxyRules complete\" ipFamily=\"{family}\"\n"));
        let both = format!("{log4}{log6}");
        for (metrics, log, expected) in [
            (&shared, &log4.repeat(2), false),
            (&shared, &both, true),
            (&shared, &format!("running in single-stack mode\n{log6}"), true),
            (&unset, &both, false),
            (&gauge4, &both, false),
            (&format!("{gauge4}{gauge6}"), &String::new(), true),
        ] {
            assert_eq!(has_synced(metrics, log), expected, "{metrics}{log}");
        }
    }
}
