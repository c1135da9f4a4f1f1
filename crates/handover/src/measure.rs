//! Takes the readings that a move is judged by.

use std::time::{Duration, Instant};

use procfs::{Current, Uptime};
use proxyshift_kernel::conntrack::{self, Statistics};
use proxyshift_kube_proxy::{Latency, LatencyKind};
use proxyshift_model::{ConntrackUse, P99, ProbeResult, Reading};

type Buckets = Vec<(f64, u64)>;

/// Latencies since kube-proxy started, and conntrack's losses since the node did.
pub(crate) fn so_far(latency: Option<Latency>, probes: Vec<ProbeResult>) -> Reading {
    let mut totals = Totals::default();
    for ((kind, _), histogram) in latency.iter().flat_map(|latency| &latency.histograms) {
        totals.add(*kind, &histogram.buckets, &[]);
    }
    let uptime = Uptime::current().map_or(Duration::ZERO, |uptime| uptime.uptime_duration());
    totals.reading(conntrack_since(Statistics::default(), uptime), probes)
}

/// Counts only what happens after it opens.
pub(crate) struct Window {
    pub opened: Instant,
    conntrack: Statistics,
    last: Option<Latency>,
    totals: Totals,
}

impl Window {
    pub fn open() -> Window {
        let conntrack = conntrack::statistics().get().copied().unwrap_or_default();
        Window { opened: Instant::now(), conntrack, last: None, totals: Totals::default() }
    }

    pub fn read(&mut self, latency: Option<Latency>, probes: Vec<ProbeResult>) -> Reading {
        latency.into_iter().for_each(|latency| self.absorb(latency));
        self.totals.reading(conntrack_since(self.conntrack, self.opened.elapsed()), probes)
    }

    /// A kube-proxy counts from the first reading that shows its first sync behind it.
    fn absorb(&mut self, now: Latency) {
        if let Some(last) = self.last.as_ref().filter(|last| last.instance == now.instance) {
            for (&(kind, family), histogram) in &now.histograms {
                // An unlabelled histogram takes the first sync of both families.
                let first_syncs = if family.is_some() { 1 } else { 2 };
                let syncs = last.histograms.get(&(LatencyKind::Sync, family));
                if syncs.is_some_and(|syncs| syncs.count >= first_syncs) {
                    let earlier = last.histograms.get(&(kind, family));
                    self.totals.add(
                        kind,
                        &histogram.buckets,
                        earlier.map_or(&[], |earlier| &earlier.buckets),
                    );
                }
            }
        }
        self.last = Some(now);
    }
}

/// Both IP families together.
#[derive(Default)]
struct Totals {
    sync: Buckets,
    programming: Buckets,
}

impl Totals {
    fn add(&mut self, kind: LatencyKind, now: &[(f64, u64)], earlier: &[(f64, u64)]) {
        let total = if kind == LatencyKind::Sync { &mut self.sync } else { &mut self.programming };
        if total.is_empty() {
            total.extend(now.iter().map(|(bound, _)| (*bound, 0)));
        }
        for (bound, count) in total {
            let [now, earlier] = [now, earlier]
                .map(|buckets| buckets.iter().rfind(|(upper, _)| upper <= bound).map_or(0, |found| found.1));
            *count = count.saturating_add(now.saturating_sub(earlier));
        }
    }

    fn reading(&self, conntrack: Option<ConntrackUse>, probes: Vec<ProbeResult>) -> Reading {
        Reading { sync: P99::of(&self.sync), programming: P99::of(&self.programming), conntrack, probes }
    }
}

fn conntrack_since(then: Statistics, period: Duration) -> Option<ConntrackUse> {
    let now = *conntrack::statistics().get()?;
    // The kernel counts a failed insert as a drop too.
    let drops = |table: Statistics| table.early_drop + table.drop.saturating_sub(table.insert_failed);
    Some(ConntrackUse {
        entries: now.entries,
        drops: drops(now).saturating_sub(drops(then)),
        failed_inserts: now.insert_failed.saturating_sub(then.insert_failed),
        period,
    })
}

#[cfg(test)]
mod tests {
    use proxyshift_kube_proxy::Histogram;
    use proxyshift_model::{Family, Mode};

    use super::*;

    #[test]
    fn no_kube_proxys_first_sync_is_counted() {
        let (opened, conntrack) = (Instant::now(), Statistics::default());
        let mut window = Window { opened, conntrack, last: None, totals: Totals::default() };
        // Each first sync is the one slow sample.
        for (instance, quick, count, expected) in
            [(1, 0, 1, 0), (1, 3, 4, 3), (2, 0, 0, 3), (2, 1, 2, 3), (2, 5, 6, 7), (3, 8, 9, 7)]
        {
            let histogram =
                Histogram { sum: 0.0, count, buckets: vec![(0.1, quick), (f64::INFINITY, count)] };
            let histograms = [((LatencyKind::Sync, Some(Family::V4)), histogram)].into();
            window.absorb(Latency {
                instance,
                mode: Mode::Nftables,
                histograms,
                last_queued: Default::default(),
            });
            assert!(window.totals.sync.iter().all(|(_, count)| *count == expected));
            assert_eq!(P99::of(&window.totals.sync).samples, expected);
        }
    }
}
