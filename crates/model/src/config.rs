use ipnet::IpNet;

/// The kube-proxy settings that matter to a change of mode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxyConfig {
    /// `ipvs.excludeCIDRs`: virtual servers here are never kube-proxy's.
    pub exclude_cidrs: Vec<IpNet>,
}
