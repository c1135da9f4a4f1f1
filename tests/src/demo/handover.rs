//! The same change of mode twice, under the same traffic: the stock way, and by a handover.

use super::Narrator;
use crate::{Lab, Proxy, Service, Traffic, TrafficReport};

const SERVICES: usize = 500;

pub fn play(narrator: &mut Narrator) {
    narrator.step(
        "Run a busier node",
        &format!(
            "A new cluster with {SERVICES} Services, and kube-proxy in iptables mode. In each switch below, a pod
             opens 50 connections a second to one Service, and keeps 16 others open."
        ),
    );
    let lab = Lab::new();
    lab.api.create(Service::fillers(SERVICES - 1).into_iter().chain([Service::probe()]));
    lab.start_proxy(Proxy::mode("iptables"));

    narrator.step(
        "Switch the stock way",
        "Change the mode and restart. The new kube-proxy deletes the old rules first, and writes its own later.",
    );
    let stock = lab.switch_the_stock_way(Proxy::mode("nftables"), Traffic::probe());
    narrator.claim(stock.new_failed > 0, "Services went dark meanwhile", losses(&stock));
    lab.start_proxy(Proxy::mode("iptables"));

    narrator.step(
        "Switch with proxyshift",
        "Back in iptables mode, the same restart, but behind a standby copy of the old routes.",
    );
    let (output, ours) = lab.hand_over("--to nftables", Proxy::mode("nftables"), Traffic::probe());
    narrator.show("proxyshift migrate --to nftables --exec restart-kube-proxy", &output.stdout);
    narrator.claim(output.code == 0, "the node has moved", format!("exit code {}", output.code));
    narrator.claim(ours.new_failed + ours.broken == 0, "no connection was lost", losses(&ours));
    let left = lab.dump().matching("proxyshift").lines().len();
    narrator.claim(left == 0, "the standby is gone", format!("{left} lines of it left"));

    let row = |name: &str, report: &TrafficReport| {
        let (new, open) = (
            format!("{} of {}", report.new_failed, report.new),
            format!("{} of {}", report.broken, report.established),
        );
        format!("{name:<14}{new:<26}{open}")
    };
    narrator.step(
        "Side by side",
        &format!(
            "{:<14}{:<26}{}\n{}\n{}",
            "Switch",
            "New connections failed",
            "Open ones broken",
            row("stock", &stock),
            row("proxyshift", &ours)
        ),
    );
}

fn losses(report: &TrafficReport) -> String {
    format!(
        "{} of {} new connections failed, {} of {} open ones broke",
        report.new_failed, report.new, report.broken, report.established
    )
}
