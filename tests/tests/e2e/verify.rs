//! `verify`, against a real API server and real kube-proxy.

use proxyshift_lab::{Lab, Pod, Proxy, Service, eventually, tcp};
use serde_json::json;

use crate::agent_support::MANIFEST;

#[test]
#[ignore = "needs root"]
fn age_is_fine_and_a_lasting_difference_from_the_api_is_not() {
    let lab = Lab::new();
    // More than one page.
    lab.api.create(
        Service::fillers(510)
            .into_iter()
            .chain([Service::probe(), Service::new("gone", "10.96.0.50", &[Pod::A])]),
    );
    lab.api.apply(MANIFEST);
    let agent = lab.env("KUBECONFIG", lab.api.kubeconfig_for("proxyshift", "proxyshift"));
    let offline = lab.env("KUBECONFIG", lab.api.unreachable_kubeconfig());
    agent.proxyshift("verify").exits(3).says("no kube-proxy");

    lab.start_proxy(Proxy::mode("iptables"));
    agent.proxyshift("verify").success().says("514 frontends as the API has it");
    lab.env("KUBECONFIG", "").proxyshift("verify").success().says("kube-proxy's own kubeconfig");
    offline.proxyshift("verify").exits(3).says("Connection refused");
    lab.proxyshift(&format!("migrate --exec '{}'", lab.restart_command(Proxy::mode("iptables")))).success();
    offline.proxyshift("verify").success().says("514 of 514 frontends identical");

    lab.api.delete_service("gone");
    lab.api.set_endpoints("probe", &[Pod::Remote]);
    eventually("the change", || lab.client.ask(tcp("10.96.0.100:80")).backend() == Some("remote"));
    let report = agent.proxyshift("verify -o json").success().json();
    assert_eq!((&report["verdict"], &report["parity"]["changed_meanwhile"]), (&json!("fine"), &json!(3)));
    offline.proxyshift("verify").success().says("3 changed, with no API");

    // kube-proxy writes only what it knows to have changed, so it does not mend this.
    lab.sh("nft delete element ip kube-proxy service-ips '{ 10.96.0.100 . tcp . 80 }'");
    agent.proxyshift("verify").exits(1).says("Service default/probe is not routed here");
    lab.sh("nft insert rule ip kube-proxy services ip saddr 192.168.50.66 return");
    agent.proxyshift("verify").exits(3).says("Not understood");
}
