//! `inspect` on captured rules.

use proxyshift_lab::{Backend, Capture, Sandbox};
use serde_json::{Value, json};

use crate::scenes::NEIGHBOURS;

fn objects<'a>(report: &'a Value, owner: &str, place: &str) -> &'a Value {
    let holdings = report["inventory"].as_array().unwrap();
    let found = holdings.iter().find(|holding| holding["owner"] == owner && holding["place"] == place);
    &found.unwrap_or_else(|| panic!("nothing of {owner} in {place}: {report:#}"))["objects"]
}

#[test]
#[ignore = "needs root"]
fn objects_are_listed_by_owner_in_both_backends_without_any_other_program() {
    for backend in Backend::ALL {
        let sandbox = Sandbox::new();
        let node = sandbox.backend(backend);
        node.load(Capture::Iptables);
        node.load(Capture::Nftables);
        node.sh(NEIGHBOURS);
        let before = node.dump();

        let report = node
            .try_sh("program=$(command -v proxyshift); PATH=/nowhere exec $program inspect -o json")
            .success()
            .json();
        assert_eq!(report["schema"], 1);
        assert_eq!(
            report["mode"],
            json!({ "configured": null, "running": null, "programmed": ["iptables", "nftables"] })
        );
        assert_eq!(report["residue"]["total"], 0, "with no kube-proxy, anything may be what serves");
        let (v4, v6) = (format!("iptables-{}", backend.name()), format!("ip6tables-{}", backend.name()));
        assert_eq!(objects(&report, "kube-proxy", &v4), &json!({ "chain": 76, "jump": 12 }));
        assert_eq!(objects(&report, "kube-proxy", &v6), &json!({ "chain": 24, "jump": 12 }));
        assert_eq!(objects(&report, "kube-proxy", "nft"), &json!({ "chain": 108, "table": 2 }));
        assert_eq!(objects(&report, "kubelet", &v4), &json!({ "chain": 4, "rule": 2 }));
        assert_eq!(objects(&report, "Calico", &v4), &json!({ "chain": 1, "rule": 1 }));
        assert_eq!(objects(&report, "CRI-O", &v4), &json!({ "chain": 1 }));
        assert_eq!(objects(&report, "kube-router", "ipset"), &json!({ "ipset": 1 }));
        assert_eq!(objects(&report, "firewalld", "nft"), &json!({ "chain": 1, "table": 1 }));
        assert_eq!(objects(&report, "unknown", &v4), &json!({ "chain": 1, "rule": 2 }));
        node.dump().assert_same(&before);
    }
}

#[test]
#[ignore = "needs root"]
fn an_empty_node_stays_empty() {
    let node = Sandbox::new();
    let report = node.proxyshift("inspect -o json").success().json();
    assert_eq!(report["inventory"], json!([]));
    assert_eq!(node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names; nft list ruleset"), "");
    assert!(!node.state_dir().exists());
}

#[test]
#[ignore = "needs root"]
fn without_privileges_nothing_is_claimed() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    let weak = |command| {
        node.try_sh(&format!(
            "setpriv --bounding-set -net_admin proxyshift --state-dir \"$STATE_DIR\" {command}"
        ))
    };
    let output = weak("inspect").exits(3).says("CAP_NET_ADMIN");
    assert!(!output.stdout.contains("No residue"), "{output}");
    assert_eq!(weak("inspect -o json").exits(3).json()["sources"]["nf_tables"], "unreadable");
    weak("cleanup --mode iptables --apply").exits(3).says("CAP_NET_ADMIN");
}

#[test]
#[ignore = "needs root"]
fn hostile_names_stay_text_and_colour_reaches_only_a_terminal() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh(r#"name=$(printf 'A\033[2J\377'); iptables -t nat -N "$name"
               iptables -t nat -A "$name" -m comment --comment "$(printf '\033]0;x\007\n.')" -j KUBE-MARK-MASQ"#);
    for output in [node.proxyshift("inspect").success(), node.proxyshift("cleanup --mode iptables").exits(1)]
    {
        assert!(!output.stdout.contains(['\x1b', '\x07']), "{output}");
        output.says("A\\u{1b}[2J");
    }
    node.try_sh("TERM=xterm script -qec 'proxyshift inspect' /dev/null").success().says("\x1b[33m");
}
