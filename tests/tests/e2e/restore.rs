//! `restore` on captured rules.

use proxyshift_lab::{Backend, Capture, Sandbox};

use crate::scenes::{NEIGHBOURS, rules};

#[test]
#[ignore = "needs root"]
fn every_mode_comes_back_as_it_was_and_only_once() {
    for (mode, capture) in
        [("iptables", Capture::Iptables), ("ipvs", Capture::IpvsRules), ("nftables", Capture::Nftables)]
    {
        for backend in Backend::ALL {
            let sandbox = Sandbox::new();
            let node = sandbox.backend(backend);
            node.load(capture);
            node.sh(&format!(
                "for tool in iptables ip6tables; do $tool -A FORWARD -i eth8; done; {NEIGHBOURS}"
            ));
            let before = rules(&node);
            node.proxyshift(&format!("cleanup --mode {mode} --apply")).success();
            // These take the indexes by which the saved rules knew kube-proxy's sets.
            node.sh("for n in 1 2 3; do ipset create later-$n hash:ip; done");
            node.proxyshift("restore").success().says("Restored");
            rules(&node).without("later-").assert_same(&before);
            node.proxyshift("restore").success().says("already in place");
            rules(&node).without("later-").assert_same(&before);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn jumps_return_among_rules_that_have_changed() {
    for backend in Backend::ALL {
        let sandbox = Sandbox::new();
        let node = sandbox.backend(backend);
        node.load(Capture::Iptables);
        node.sh("iptables -t nat -I PREROUTING -i first; iptables -t nat -A PREROUTING -i gone; iptables -t nat -A PREROUTING -i after");
        node.proxyshift("cleanup --mode iptables --apply").success();
        node.sh("iptables -t nat -I PREROUTING -i top; iptables -t nat -D PREROUTING -i gone; iptables -t nat -A PREROUTING -i last");
        node.proxyshift("restore").success();
        let order = node.sh("iptables -t nat -S PREROUTING | grep ^-A | awk '{print $NF}' | xargs");
        assert_eq!(order, "top first KUBE-SERVICES after last\n");
    }
}

#[test]
#[ignore = "needs root"]
fn a_backup_is_chosen_by_id_and_refused_when_damaged_or_from_another_boot() {
    let node = Sandbox::new();
    node.proxyshift("restore").exits(1).says("there is no backup");
    node.load(Capture::Iptables);
    node.load(Capture::Nftables);
    let first = node.proxyshift("cleanup --mode nftables --apply -o json").success().json()["backup"].clone();
    let second =
        node.proxyshift("cleanup --mode iptables --apply -o json").success().json()["backup"].clone();
    let (first, second) = (first.as_str().unwrap(), second.as_str().unwrap());
    let cleaned = node.dump();

    node.proxyshift("restore ../lock").exits(1).says(first).says(second);
    node.try_sh("echo other >boot; unshare -m sh -c 'mount --bind boot /proc/sys/kernel/random/boot_id; proxyshift --state-dir $STATE_DIR restore'")
        .exits(1)
        .says("rebooted");
    node.sh(&format!("truncate -s -100 \"$STATE_DIR/backups/{second}\""));
    node.proxyshift("restore").exits(1).says("checksum");
    node.dump().assert_same(&cleaned);

    node.proxyshift(&format!("restore {first}")).success();
    assert!(node.dump().contains("nft ip kube-proxy") && !node.dump().contains("KUBE-SERVICES"));
}
