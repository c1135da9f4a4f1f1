//! One change of mode under traffic, the stock way or by a handover. The demo and the benchmark share it.

use std::{thread, time::Duration};

use crate::{Lab, Output, Proxy, Traffic, TrafficReport};

/// Traffic runs so long before a change, and after it.
const MARGIN: Duration = Duration::from_secs(1);

impl Lab {
    /// Restarts kube-proxy as `proxy` says, with no handover.
    pub(crate) fn switch_the_stock_way(&self, proxy: Proxy, traffic: Traffic) -> TrafficReport {
        self.under_traffic(traffic, || self.start_proxy(proxy)).1
    }

    /// Runs `proxyshift migrate ARGS` with a switch that restarts kube-proxy as `proxy` says.
    pub(crate) fn hand_over(&self, args: &str, proxy: Proxy, traffic: Traffic) -> (Output, TrafficReport) {
        let exec = self.restart_command(proxy);
        self.under_traffic(traffic, || self.proxyshift(&format!("migrate {args} --exec '{exec}'")))
    }

    pub(crate) fn under_traffic<T>(
        &self,
        traffic: Traffic,
        change: impl FnOnce() -> T,
    ) -> (T, TrafficReport) {
        // Untranslated entries from an earlier outage would fail this run's connections too.
        self.try_sh("conntrack -D -p tcp --state SYN_SENT");
        let running = self.client.traffic(traffic);
        thread::sleep(MARGIN);
        let result = change();
        thread::sleep(MARGIN);
        (result, running.stop())
    }
}
