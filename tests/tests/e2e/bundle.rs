//! A bundle, and the rehearsal from it on a machine that has nothing of the node.

use std::fs;

use proxyshift_lab::{Backend, Lab, Proxy, Sandbox, Service, fixture, tcp};
use serde_json::{Value, json};

const FLOW: &str = "--flow 192.168.50.77,192.168.50.10,30080";

/// Each flow, and its outcomes.
fn flows(rehearsal: &Value) -> Vec<Value> {
    let outline = |flow: &Value| {
        json!(["client", "destination", "protocol", "origin", "before", "during"].map(|part| &flow[part]))
    };
    rehearsal["flows"].as_array().unwrap().iter().map(outline).collect()
}

fn asked(rehearsal: &Value) -> Value {
    let flow = rehearsal["flows"].as_array().unwrap().iter().find(|flow| flow["origin"] == "asked").unwrap();
    json!([flow["before"][0]["fate"], flow["after"][0]["fate"]])
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_bundle_has_no_secret_and_rehearses_as_its_node_does() {
    let (lab, elsewhere) = (Lab::new(), Sandbox::new());
    lab.api.create(Service::rich());
    let config = "nodePortAddresses: [0.0.0.0/0]\napiToken: hunter2";
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy).config(config));
    lab.sh("nft 'table inet wall { chain in { type filter hook input priority 0; iif eth1 tcp dport 22 drop comment \"token=hunter2\"; }; }'
            iptables-legacy -A INPUT -p tcp --dport 9 -m comment --comment password=hunter2
            iptables-legacy -P FORWARD DROP; iptables-legacy -A FORWARD -i pod-+ -j ACCEPT
            echo 'I0101 sent -H \"Authorization: Bearer hunter2\"' >>/proc/$(cat kube-proxy.pid)/fd/2");
    lab.client.ask(tcp("192.168.50.10:30080"));
    let here = lab.proxyshift(&format!("rehearse {FLOW} -o json")).exits(1).json();
    assert_eq!(asked(&here), json!(["answered", "dropped"]));

    let before = lab.dump();
    lab.proxyshift("bundle node.tar.gz").success().says("Wrote node.tar.gz");
    lab.dump().assert_same(&before);
    lab.proxyshift("bundle node.tar.gz").exits(1).says("exists");
    let names = lab.sh("stat -c %a node.tar.gz; mkdir unpacked; tar -xvzf node.tar.gz -C unpacked");
    assert!(names.starts_with("600\nproxyshift-bundle\n"), "{names}");
    for (file, words) in [
        ("rules.txt", "iptables-legacy filter"),
        ("network.txt", "192.168.50.10"),
        ("services.json", "10.96.0."),
        ("check.json", "forward-policy"),
        ("kube-proxy.json", "apiToken"),
        ("kube-proxy.log", "Authorization"),
        ("versions.json", "1.34.3"),
    ] {
        assert!(fs::read_to_string(lab.path("unpacked").join(file)).unwrap().contains(words), "{file}");
    }
    // CBOR puts the byte 24 before each letter of a list of bytes.
    assert_eq!(
        lab.sh("cat unpacked/* | tr -d '\\030' | grep -aoE 'hunter2|=xxxxxxx' | sort -u"),
        "=xxxxxxx\n"
    );

    elsewhere.write("node.tar.gz", fs::read(lab.path("node.tar.gz")).unwrap());
    let there =
        elsewhere.proxyshift(&format!("rehearse --bundle node.tar.gz {FLOW} -o json")).exits(1).json();
    assert_eq!((flows(&there), asked(&there)), (flows(&here), asked(&here)));
    assert!(there["not_rehearsed"].to_string().contains("a bundle holds no program"));
    assert_eq!(
        elsewhere.sh("nft list tables; ip -o link | grep pod- || :; cat /proc/net/ip_tables_names"),
        ""
    );

    elsewhere.sh("head -c 3000 node.tar.gz >cut.tar.gz; echo words >text; tar -czf other.tar.gz text");
    for (file, cause) in [
        ("cut.tar.gz", "no whole .tar.gz"),
        ("text", "no whole .tar.gz"),
        ("other.tar.gz", "not a proxyshift bundle"),
    ] {
        elsewhere.proxyshift(&format!("rehearse --bundle {file}")).exits(1).says(cause);
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_bundle_of_each_version_still_shows_its_fault() {
    let file = fixture("stored/bundle/1/forward-policy.tar.gz");
    let rehearsal = Sandbox::new()
        .proxyshift(&format!("rehearse --bundle '{}' {FLOW} -o json", file.display()))
        .exits(1)
        .json();
    assert_eq!(asked(&rehearsal), json!(["answered", "dropped"]));
}
