//! What `check` says of other programs' rules and files, held against what then happens.

use proxyshift_lab::{Backend, Capture, Host, Lab, Pod, Proxy, Sandbox, Service};
use serde_json::{Value, json};

use crate::scenes::{answers, expect, is_kube_proxys, rules};

/// The host's files are those in the lab's directory `root`.
fn check(node: &Host) -> Value {
    node.sh("mkdir -p root/etc/sysctl.d root/etc/iptables root/etc/sysconfig");
    node.proxyshift("--host-root root check -o json").json()
}

#[track_caller]
fn neighbours(node: &Host, status: &str, text: &str) -> Value {
    let found = expect(&check(node), "neighbours", status);
    assert!(found.to_string().contains(text), "{text}: {found:#}");
    found
}

fn apply_fix(node: &Host, finding: &Value) {
    node.sh(&finding["fix"].as_str().unwrap().replace(" /etc/", " root/etc/"));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_common_node_has_no_warning_and_what_breaks_later_has_one() {
    let lab = Lab::new();
    lab.sh("ip address flush dev eth1");
    lab.api.create([Service::new("web", "10.96.0.80", &[Pod::A])]);
    lab.start_proxy(Proxy::mode(""));
    common_neighbours_raise_nothing(&lab);
    a_dnat_to_loopback_needs_the_setting_at_boot(&lab);
    saved_rules_come_back_stale(&lab);
}

fn common_neighbours_raise_nothing(lab: &Lab) {
    lab.write("root/etc/kubernetes/manifests/audit.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\n");
    lab.write("root/etc/kubernetes/manifests/notes", "to do: [\n");
    lab.sh("for chain in cali-POSTROUTING FLANNEL-POSTRTG; do
                iptables -t nat -N $chain; iptables -t nat -A POSTROUTING -j $chain
            done
            nft 'table ip aws-cni {
                set local { type ipv4_addr; }
                chain nat-prerouting { type nat hook prerouting priority -90; ip daddr @local return; }
            }'");
    let report = check(lab);
    let mut findings = report["findings"].as_array().unwrap().iter();
    assert!(report["verdict"] == "ready" && findings.all(|found| found["status"] == "pass"), "{report:#}");
    for notice in
        ["audit.yaml is no Pod", "mode is unset", "Calico writes", "Flannel is here", "VPC CNI is here"]
    {
        assert!(report.to_string().contains(notice), "{notice}: {report:#}");
    }
    // As kubespray runs it.
    let felix = lab.spawn("cp /bin/sleep calico-node; FELIX_NFTABLESMODE=Disabled exec ./calico-node 600");
    proxyshift_lab::eventually("Calico runs", || lab.try_sh("pgrep -x calico-node").code == 0);
    neighbours(lab, "warn", "calico_nftable_mode: Enabled");
    drop(felix);
    lab.sh("iptables -t nat -D POSTROUTING -j cali-POSTROUTING");
}

fn a_dnat_to_loopback_needs_the_setting_at_boot(lab: &Lab) {
    const RULE: &str = "-i eth0 -p tcp --dport 9100 -j DNAT --to 127.0.0.1:10249";
    let reaches =
        || lab.ext.try_sh("curl -sfm 1 --noproxy '*' 192.168.50.10:9100/proxyMode || :").stdout == "iptables";
    lab.sh("iptables -t nat -A OUTPUT -p tcp --dport 9100 -j DNAT --to 127.0.0.1:10249");
    neighbours(lab, "pass", "");
    let native = |rule| {
        format!("nft 'table inet site {{ chain c {{ type nat hook prerouting priority 0; {rule}; }}; }}'")
    };
    for (add, remove) in [
        (format!("iptables-legacy -t nat -A PREROUTING {RULE}"), "iptables-legacy -t nat -F"),
        (native("tcp dport 9100 dnat ip to 127.0.0.1:10249"), "nft delete table inet site"),
        (
            native("dnat ip addr . port to tcp dport map { 9100 : 127.0.0.1 . 10249 }"),
            "nft delete table inet site",
        ),
    ] {
        lab.sh(&add);
        assert!(reaches(), "{add}");
        neighbours(lab, "warn", "DNAT to 127.0.0.1");
        lab.sh(remove);
    }
    lab.sh(&format!("iptables -t nat -A PREROUTING {RULE}"));
    for (link, status) in [("eth0", "pass"), ("*", "pass"), ("eth1", "warn")] {
        lab.write("root/etc/sysctl.d/site.conf", format!("net.ipv4.conf.{link}.route_localnet=1\n"));
        neighbours(lab, status, "");
    }
    apply_fix(lab, &neighbours(lab, "warn", "route_localnet"));
    neighbours(lab, "pass", "");
    lab.sh("sysctl -w net.ipv4.conf.all.route_localnet=0");
    assert!(!reaches());
    lab.sh("sysctl -p root/etc/sysctl.d/zz-*.conf");
    assert!(reaches());
}

fn saved_rules_come_back_stale(lab: &Lab) {
    // The nfacct counters go with iptables mode, and a file that names them would not load at all.
    lab.sh(r"iptables-save | sed -E 's/-m nfacct --nfacct-name +\w+ //' | tee stale > root/etc/iptables/rules.v4");
    let finding = neighbours(lab, "warn", "/etc/iptables/rules.v4");
    lab.api.set_endpoints("web", &[Pod::B]);
    lab.start_proxy(Proxy::mode("nftables"));
    lab.a.sh("iptables -A INPUT -j DROP");
    lab.sh("iptables-restore stale");
    assert!(!answers(&lab.client, "10.96.0.80:80", 1));
    neighbours(lab, "warn", "/etc/iptables/rules.v4");

    apply_fix(lab, &finding);
    lab.sh("iptables-restore root/etc/iptables/rules.v4");
    assert!(answers(&lab.client, "10.96.0.80:80", 10));
    neighbours(lab, "pass", "");
}

#[test]
#[ignore = "needs root"]
fn the_fix_for_saved_rules_takes_out_only_kube_proxys() {
    let sandbox = Sandbox::new();
    let node = sandbox.backend(Backend::Legacy);
    node.load(Capture::Iptables);
    node.sh(crate::scenes::NEIGHBOURS);
    check(&node);
    node.sh("iptables-save -c > root/etc/sysconfig/iptables; ip6tables-save > root/etc/iptables/rules.v6");
    let before = rules(&node);
    let finding = neighbours(&node, "warn", "rules.v6");
    apply_fix(&node, &finding);
    apply_fix(&node, &finding);
    neighbours(&node, "pass", "");
    node.sh("iptables-restore root/etc/sysconfig/iptables; ip6tables-restore root/etc/iptables/rules.v6");
    let is_counter = |line: &str| line.contains("_pkts") && !line.contains("KUBE-");
    rules(&node).assert_same(&before.filter(|line| is_counter(line) || !is_kube_proxys(line)));
}

#[test]
#[ignore = "needs root"]
fn antrea_replaces_kube_proxy_only_with_proxy_all_and_ovn_always() {
    let node = Sandbox::new();
    for (change, verdict) in [
        (
            "ip link add antrea-gw0 type bridge; ipset create ANTREA-NODEPORT-IP hash:ip,port
             iptables -t nat -N ANTREA-PREROUTING; iptables -t nat -N ANTREA-NODE-PORT-LOCAL
             iptables -t nat -A ANTREA-PREROUTING -m set --match-set ANTREA-NODEPORT-IP dst,dst -j DNAT --to 169.254.0.252
             iptables -t nat -A ANTREA-NODE-PORT-LOCAL -p tcp --dport 61000 -j DNAT --to 10.244.0.3
             iptables -t nat -A PREROUTING -j ANTREA-NODE-PORT-LOCAL",
            "blocked",
        ),
        ("iptables -t nat -A PREROUTING -j ANTREA-PREROUTING", "not-applicable"),
        (
            "nft flush ruleset
             nft 'table inet antrea { chain nat-output-proxy-all { type nat hook output priority 0; }; }'",
            "not-applicable",
        ),
        ("ip link delete antrea-gw0", "blocked"),
        ("nft flush ruleset; ip link add ovn-k8s-mp0 type bridge", "not-applicable"),
    ] {
        node.sh(change);
        assert_eq!(check(&node)["verdict"], verdict, "{change}");
    }
}

/// One address lies in the uplink's subnet, and one is routed.
pub fn with_external_ips() -> Service {
    Service::new("public", "10.96.0.14", &[Pod::A])
        .spec(json!({"externalIPs": ["192.168.50.77", "198.51.100.77"]}))
}

/// Goes on with another test's node, which has [`with_external_ips`], to spare a VM.
pub fn in_ipvs_mode(lab: &Lab) {
    assert!(answers(&lab.ext, "192.168.50.77:80", 10));
    lab.write("root/etc/sysctl.conf", "net.ipv4.ip_forward=1\n");
    let found = neighbours(lab, "block", "192.168.50.77 is in the subnet of eth0");
    assert!(!found.to_string().contains("198.51.100.77"), "{found:#}");

    // What the move would do to ARP.
    lab.sh("sysctl -w net.ipv4.conf.eth0.arp_ignore=1
            ipvsadm-save -n > root/etc/sysconfig/ipvsadm; ipset save > root/etc/iptables/ipsets
            echo 'create site hash:ip' >> root/etc/iptables/ipsets; iptables-save > root/etc/iptables/rules.v4");
    lab.ext.sh("ip neigh flush all");
    assert!(!answers(&lab.ext, "192.168.50.77:80", 2));
    apply_fix(lab, &neighbours(lab, "warn", "virtual servers of kube-proxy's"));
    assert_eq!(
        lab.sh("cat root/etc/sysconfig/ipvsadm root/etc/iptables/ipsets").trim(),
        "create site hash:ip"
    );
    lab.sh(
        "iptables-restore --test root/etc/iptables/rules.v4; ! grep KUBE-SERVICES root/etc/iptables/rules.v4",
    );
}
