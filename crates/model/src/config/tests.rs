use serde_json::json;

use super::*;

const FILE: &str = "\
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: ipvs
clusterCIDR: 10.244.0.0/16,fd00:244::/32
conntrack: {tcpBeLiberal: true, maxPerCore: null}
featureGates: {A: true, B: false}
metricsBindAddress: \"\"
nodePortAddresses: [primary]
detectLocalMode: BridgeInterface
detectLocal: {bridgeInterface: cni0}
iptables: {masqueradeAll: true, masqueradeBit: 12, syncPeriod: 0s}
nftables: {masqueradeAll: true, masqueradeBit: null}
ipvs:
  excludeCIDRs: [10.0.0.0/24, 10.0.1.0/24]
  scheduler: sh
  strictARP: true
  syncPeriod: 1m30s
  minSyncPeriod: 1.5s
  tcpTimeout: 0h15m0s
";

fn expected() -> ProxyConfig {
    ProxyConfig::from_file(FILE.as_bytes()).unwrap()
}

fn file_with(lines: &str) -> Result<ProxyConfig, ConfigError> {
    ProxyConfig::from_file(format!("kind: KubeProxyConfiguration\n{lines}").as_bytes())
}

#[test]
fn each_mode_reads_its_own_section() {
    let config = expected();
    let settings = |mode| {
        let ModeSettings { masquerade_all, masquerade_bit, sync_period, min_sync_period } =
            *config.settings(mode);
        (masquerade_all, masquerade_bit, sync_period.as_secs(), min_sync_period.as_millis())
    };
    assert_eq!(Mode::ALL.map(settings), [(true, 12, 30, 1000), (true, 12, 90, 1500), (true, 14, 30, 1000)]);
    assert_eq!((config.mode, config.scheduler.as_deref()), (Some(Mode::Ipvs), Some("sh")));
    assert_eq!((config.exclude_cidrs.len(), config.cluster_cidrs.len()), (2, 2));
    assert_eq!(config.ipvs_timeouts.tcp, Duration::from_secs(900));
    assert_eq!(config.detect_local, DetectLocal::BridgeInterface("cni0".into()));
    assert_eq!(config.metrics_bind_address, None);
    assert!(config.strict_arp && config.tcp_be_liberal && config.localhost_node_ports);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let as_json = serde_json::to_vec_pretty(&serde_saphyr::from_str::<Value>(FILE).unwrap()).unwrap();
    let utf16 = format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", FILE.replace('\n', "\r\n")),
        format!("# ours\n---\n{FILE}---\nkind: Other\n"),
        format!("mode: iptables\n{FILE}unknown: 1"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([as_json, utf16]) {
        assert_eq!(ProxyConfig::from_file(&bytes), Ok(expected()), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn flags_give_what_the_file_gives() {
    let line = "--proxy-mode=iptables --proxy_mode ipvs -v 2 --masquerade-all --iptables-masquerade-bit 12 \
        --cluster-cidr=10.244.0.0/16,fd00:244::/32 --conntrack-tcp-be-liberal=True --ipvs-strict-arp \
        --feature-gates=A=true --feature-gates B=false --nodeport-addresses=primary --ipvs-scheduler=sh \
        --detect-local-mode=BridgeInterface --pod-bridge-interface=cni0 --ipvs-exclude-cidrs=10.0.0.0/24 \
        --ipvs-exclude-cidrs=10.0.1.0/24 --ipvs-sync-period=90s --ipvs-min-sync-period=1500ms \
        --ipvs-tcp-timeout=15m --ipvs-udp-timeout=0";
    let flags = Flags::parse(&line.split_whitespace().collect::<Vec<_>>());
    assert_eq!(ProxyConfig::from_flags(&flags), Ok(expected()));
}

#[test]
fn configz_is_read_in_each_shape() {
    let page = |config| {
        ProxyConfig::from_configz(json!({"kubeproxy.config.k8s.io": config}).to_string().as_bytes()).unwrap()
    };
    assert_eq!(page(serde_saphyr::from_str::<Value>(FILE).unwrap()), expected());

    let from_1_31 = page(json!({
        "Mode": "ipvs", "SyncPeriod": "1m30s", "MinSyncPeriod": "1.5s", "NodePortAddresses": null,
        "Linux": {"MasqueradeAll": true, "Conntrack": {"TCPBeLiberal": true}},
        "IPTables": {"MasqueradeBit": 12}, "IPVS": {"ExcludeCIDRs": ["10.0.0.0/24", "10.0.1.0/24"]},
        "DetectLocal": {"ClusterCIDRs": ["10.244.0.0/16", "fd00:244::/32"]},
    }));
    let to_1_30 = page(json!({
        "Mode": "ipvs", "Conntrack": {"TCPBeLiberal": true}, "ClusterCIDR": "10.244.0.0/16,fd00:244::/32",
        "IPTables": {"MasqueradeBit": 12, "MasqueradeAll": true},
        "IPVS": {"ExcludeCIDRs": ["10.0.0.0/24", "10.0.1.0/24"], "SyncPeriod": "1m30s", "MinSyncPeriod": "1.5s"},
    }));
    let in_use = |c: ProxyConfig| (c.mode, c.ipvs, c.exclude_cidrs, c.cluster_cidrs, c.tcp_be_liberal);
    assert_eq!(in_use(from_1_31), in_use(expected()));
    assert_eq!(in_use(to_1_30), in_use(expected()));
}

#[test]
fn an_empty_or_miscased_mode_is_unset_as_it_is_for_kube_proxy() {
    for lines in ["", "mode:", "mode: \"\"", "Mode: ipvs"] {
        assert_eq!(file_with(lines), Ok(ProxyConfig::default()), "{lines}");
    }
}

#[test]
fn errors_name_the_field() {
    for (lines, message) in [
        ("mode: NFTables", "mode: kube-proxy refuses \"NFTables\": write \"nftables\""),
        ("mode: nft", "mode: \"nft\" is not a kube-proxy mode"),
        ("ipvs: {excludeCIDRs: [10.0.0.1]}", "ipvs.excludeCIDRs: \"10.0.0.1\" is not a CIDR"),
        ("ipvs: {syncPeriod: soon}", "ipvs.syncPeriod: \"soon\" is not a duration"),
        ("iptables: {masqueradeBit: 32}", "iptables.masqueradeBit: 32 is not a bit"),
        ("nftables: 3", "nftables.masqueradeAll: its section is not a map"),
        ("mode: [", "it is neither YAML nor JSON"),
    ] {
        let error = file_with(lines).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
    for other in ["", "kind: ConfigMap", "- a", "text"] {
        assert_eq!(ProxyConfig::from_file(other.as_bytes()), Err(ConfigError::WrongKind), "{other}");
    }
}

#[test]
fn the_list_of_addresses_is_read_as_kube_proxy_reads_it() {
    let [primary, second] = ["192.168.50.10", "192.168.60.10"].map(|text| text.parse().unwrap());
    for (listed, target, expected) in [
        ("", Mode::Nftables, [true, false, false]),
        ("", Mode::Ipvs, [true, true, false]),
        ("", Mode::Iptables, [true, true, true]),
        ("primary", Mode::Iptables, [true, false, false]),
        ("0.0.0.0/0", Mode::Nftables, [true, true, false]),
        ("192.168.60.0/24", Mode::Nftables, [false, true, false]),
        ("fd00::/8", Mode::Nftables, [true, true, false]),
    ] {
        let node_port_addresses = listed.split_terminator(',').map(String::from).collect();
        let next = ProxyConfig { node_port_addresses, ..ProxyConfig::default() };
        let answers = [primary, second, [127, 0, 0, 1].into()]
            .map(|address| next.answers_node_ports(target, address, &[primary]));
        assert_eq!(answers, expected, "{listed} in {target}");
    }
}
