//! `restore` on captured rules.

use proxyshift_lab::{Backend, Capture, Lab, Pod, Proxy, Sandbox, Service, eventually, tcp};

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
        node.sh("iptables -t nat -I PREROUTING -i top; iptables -t nat -D PREROUTING -i gone; iptables -t nat -A PREROUTING -i last; iptables -t nat -N KUBE-MARK-MASQ");
        node.proxyshift("restore").success();
        let order = node.sh("iptables -t nat -S PREROUTING | grep ^-A | awk '{print $NF}' | xargs");
        assert_eq!(order, "top first KUBE-SERVICES after last\n");
        assert!(
            node.dump().contains("nat -A KUBE-MARK-MASQ -j MARK"),
            "an empty chain of that name is filled again"
        );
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

#[test]
#[ignore = "needs root"]
fn the_other_backend_does_not_return_once_it_would_lead_elsewhere() {
    let lab = Lab::new();
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A]).node_port(30080)]);
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    lab.start_proxy(Proxy::mode("iptables").config("nodePortAddresses: [primary]"));
    lab.proxyshift("cleanup --mode iptables --apply").exits(1).says("in use");
    lab.proxyshift("cleanup --apply")
        .success()
        .says("only the old rules answer NodePorts on 10.244.0.1, 127.0.0.1, 192.168.60.10");
    lab.proxyshift("restore").success();
    lab.proxyshift("cleanup --apply").success();

    lab.api.set_endpoints("web", &[Pod::B]);
    eventually("the new backend", || lab.client.ask(tcp("10.96.0.12:80")).backend() == Some("b"));
    lab.proxyshift("restore").exits(1).says("10.96.0.12:80/tcp elsewhere");
}
