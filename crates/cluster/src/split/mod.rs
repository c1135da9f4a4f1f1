//! kube-proxy's DaemonSet, and the second one that splits a cluster between two modes.

mod daemon_set;
mod owner;
mod placement;

use proxyshift_model::{Mode, keys::KUBE_PROXY_LABEL};
use serde::Serialize;

use crate::{Error, Rest};
pub use daemon_set::{ProxyDaemonSet, UnknownConfig};

/// The DaemonSets that run kube-proxy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    /// The distribution's own, for every node that the second does not take.
    pub stock: Option<ProxyDaemonSet>,
    /// Ours, for the nodes whose label names its mode.
    pub second: Option<(Mode, ProxyDaemonSet)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    Erased,
    Images,
    Config,
}

/// Something that makes a flip of the label unsafe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub detail: String,
    /// A flip back to the stock DaemonSet is safe all the same.
    #[serde(skip)]
    allows_way_back: bool,
}

impl FaultKind {
    pub const ALL: [FaultKind; 3] = [FaultKind::Erased, FaultKind::Images, FaultKind::Config];

    pub fn as_str(self) -> &'static str {
        match self {
            FaultKind::Erased => "erased",
            FaultKind::Images => "images",
            FaultKind::Config => "config",
        }
    }
}

impl Split {
    /// Why no node may flip to `mode`.
    pub fn fault_towards(&self, mode: Mode) -> Option<String> {
        if self.finalizing().is_some() {
            return Some("it is being finalized".into());
        }
        let to_second = self.second.as_ref().is_some_and(|(second, _)| *second == mode);
        self.faults().into_iter().find(|fault| to_second || !fault.allows_way_back).map(|fault| fault.detail)
    }

    /// The mode, once the stock DaemonSet is ready to take every node back.
    pub fn finalizing(&self) -> Option<Mode> {
        let stock = self.stock.as_ref().filter(|stock| stock.is_on_delete() && !stock.is_split())?;
        let marked = stock.object["metadata"]["annotations"][Split::FINALIZING].as_str()?.parse().ok();
        stock.mode().ok().filter(|&mode| Some(mode) == marked)
    }

    /// On the stock DaemonSet, between the two commits that end a split.
    pub const FINALIZING: &str = "proxyshift.dev/finalizing";
    pub const STOCK: &str = "kube-proxy";

    /// Of the second DaemonSet, and of its ConfigMap.
    pub fn second_name(mode: Mode) -> String {
        format!("{}-{mode}", Split::STOCK)
    }

    /// A name proves nothing: an operator's own copy may have it.
    pub fn is_ours(object: &serde_json::Value) -> bool {
        object["metadata"]["labels"][KUBE_PROXY_LABEL].is_string()
    }

    pub async fn read(api: &Rest) -> Result<Split, Error> {
        Ok(Split {
            second: Split::read_second(api).await?,
            stock: ProxyDaemonSet::read(api, Split::STOCK).await?,
        })
    }

    /// `None` if the cluster is not split. It then reads nothing of the distribution's.
    pub async fn find(api: &Rest) -> Result<Option<Split>, Error> {
        let Some(second) = Split::read_second(api).await? else { return Ok(None) };
        Ok(Some(Split { second: Some(second), stock: ProxyDaemonSet::read(api, Split::STOCK).await? }))
    }

    async fn read_second(api: &Rest) -> Result<Option<(Mode, ProxyDaemonSet)>, Error> {
        for mode in Mode::ALL.into_iter().rev() {
            let found = ProxyDaemonSet::read(api, &Split::second_name(mode)).await?;
            if let Some(second) = found.filter(|set| Split::is_ours(&set.object)) {
                return Ok(Some((mode, second)));
            }
        }
        Ok(None)
    }

    /// The one that runs on a node with this value of the label.
    pub fn serving(&self, label: Option<&str>) -> Option<&ProxyDaemonSet> {
        match &self.second {
            Some((mode, second)) if label == Some(mode.as_str()) => Some(second),
            _ => self.stock.as_ref(),
        }
    }

    /// The one that would bring a node to `mode`.
    pub fn running(&self, mode: Mode) -> Option<&ProxyDaemonSet> {
        self.serving(Some(mode.as_str())).filter(|set| set.mode().is_ok_and(|own| own == mode))
    }

    pub fn faults(&self) -> Vec<Fault> {
        let Some((mode, second)) = self.second.as_ref().filter(|_| self.finalizing().is_none()) else {
            return Vec::new();
        };
        let (name, mut faults) = (second.name(), Vec::new());
        let both_ways = |kind, detail| Fault { kind, detail, allows_way_back: false };
        // The second's anti-affinity keeps the stock pod waiting, and it starts once the label has flipped back.
        let one_way = |kind, detail| Fault { kind, detail, allows_way_back: true };
        if !second.takes_only(*mode) {
            let detail = format!("DaemonSet {name} has lost its nodeSelector or its anti-affinity");
            faults.push(both_ways(FaultKind::Erased, detail));
        }
        match second.mode() {
            Ok(named) if named == *mode => {}
            Ok(named) => faults
                .push(both_ways(FaultKind::Config, format!("the ConfigMap of {name} names {named} mode"))),
            Err(why) => faults.push(both_ways(FaultKind::Config, why.to_string())),
        }
        let Some(stock) = &self.stock else {
            faults.push(both_ways(FaultKind::Erased, "DaemonSet kube-proxy is gone".into()));
            return faults;
        };
        if !stock.leaves_out(*mode) {
            let detail = format!(
                "DaemonSet kube-proxy does not leave out the nodes with {KUBE_PROXY_LABEL}={mode}, as happens when kubeadm applies it again"
            );
            faults.push(one_way(FaultKind::Erased, detail));
        } else if let Some(rolling) = [stock, second].into_iter().find(|set| !set.is_on_delete()) {
            let name = rolling.name();
            let detail = format!("DaemonSet {name} is no longer under OnDelete, as a forced apply leaves it");
            faults.push(one_way(FaultKind::Erased, detail));
        }
        if stock.image() != second.image() {
            let detail = format!("kube-proxy has image {}, but {name} has {}", stock.image(), second.image());
            faults.push(one_way(FaultKind::Images, detail));
        }
        match stock.mode() {
            Ok(named) if named == *mode => {
                faults.push(both_ways(
                    FaultKind::Config,
                    format!("both DaemonSets' ConfigMaps name {mode} mode"),
                ));
            }
            Ok(_) => {}
            Err(why) => faults.push(both_ways(FaultKind::Config, why.to_string())),
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub(super) fn stock(config: &str) -> ProxyDaemonSet {
        let object = json!({
            "metadata": {"name": "kube-proxy"},
            "spec": {"selector": {"matchLabels": {"k8s-app": "kube-proxy"}}, "template": {
                "metadata": {"labels": {"k8s-app": "kube-proxy"}},
                "spec": {
                    "containers": [{
                        "name": "kube-proxy",
                        "image": "kube-proxy:v1.34.3",
                        "command": ["/usr/local/bin/kube-proxy", "--config=/var/lib/kube-proxy/config.conf"],
                        "volumeMounts": [{"name": "settings", "mountPath": "/var/lib/kube-proxy"}],
                    }],
                    "volumes": [{"name": "settings", "configMap": {"name": "kube-proxy"}}],
                },
            }},
        });
        ProxyDaemonSet { object, config_map: Some(config_map(config)) }
    }

    fn config_map(config: &str) -> Value {
        json!({"data": {"config.conf": format!("kind: KubeProxyConfiguration\n{config}")}})
    }

    fn whole() -> Split {
        let (stock, mode) = (stock(""), Mode::Nftables);
        let second =
            ProxyDaemonSet { object: stock.second_for(mode), config_map: Some(config_map("mode: nftables")) };
        Split {
            stock: Some(ProxyDaemonSet { object: stock.without(mode), ..stock }),
            second: Some((mode, second)),
        }
    }

    #[test]
    fn the_label_chooses_the_daemon_set() {
        let split = whole();
        assert_eq!(split.faults(), []);
        let names =
            [None, Some("iptables"), Some("nftables")].map(|label| split.serving(label).unwrap().name());
        assert_eq!(names, ["kube-proxy", "kube-proxy", "kube-proxy-nftables"]);
        let names = Mode::ALL.map(|mode| split.running(mode).map(ProxyDaemonSet::name));
        assert_eq!(names, [Some("kube-proxy"), None, Some("kube-proxy-nftables")]);
    }

    #[test]
    fn a_stock_daemon_set_that_is_applied_again_keeps_no_node_from_going_back() {
        let mut forced = whole();
        forced.stock.as_mut().unwrap().object["spec"]["updateStrategy"] = json!({"type": "RollingUpdate"});
        for split in [Split { stock: Some(stock("")), ..whole() }, forced] {
            assert!(split.fault_towards(Mode::Nftables).is_some());
            assert_eq!(split.fault_towards(Mode::Iptables), None);
        }
    }

    #[test]
    fn each_kind_of_drift_is_a_fault() {
        fn second(split: &mut Split) -> &mut ProxyDaemonSet {
            &mut split.second.as_mut().unwrap().1
        }
        type Change = fn(&mut Split);
        let changes: [(Change, _); 7] = [
            (|split| split.stock = Some(stock("")), FaultKind::Erased),
            (|split| split.stock = None, FaultKind::Erased),
            (
                |split| second(split).object["spec"]["template"]["spec"]["affinity"] = json!({}),
                FaultKind::Erased,
            ),
            (
                |split| {
                    second(split).object["spec"]["template"]["spec"]["containers"][0]["image"] = json!("old")
                },
                FaultKind::Images,
            ),
            (|split| second(split).config_map = Some(config_map("mode: ipvs")), FaultKind::Config),
            (|split| second(split).config_map = None, FaultKind::Config),
            (
                |split| split.stock.as_mut().unwrap().config_map = Some(config_map("mode: nftables")),
                FaultKind::Config,
            ),
        ];
        for (n, (change, kind)) in changes.into_iter().enumerate() {
            let mut split = whole();
            change(&mut split);
            assert_eq!(Vec::from_iter(split.faults().iter().map(|fault| fault.kind)), [kind], "change {n}");
        }
    }
}
