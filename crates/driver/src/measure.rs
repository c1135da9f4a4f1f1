//! Takes the readings that a move is judged by.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use procfs::{Current, Uptime};
use proxyshift_handover::Span;
use proxyshift_kernel::conntrack::{self, Statistics};
use proxyshift_kube_proxy::{Latency, LatencyKind};
use proxyshift_model::{ConntrackUse, P99, Reading, SHORTEST_RATE};

type Buckets = Vec<(f64, u64)>;

/// Latencies since kube-proxy started, and conntrack's losses since the node did.
pub fn so_far(latency: Option<Latency>) -> Reading {
    let mut totals = Totals::default();
    for ((kind, _), histogram) in latency.iter().flat_map(|latency| &latency.histograms) {
        totals.add(*kind, &histogram.buckets, &[]);
    }
    let uptime = Uptime::current().map_or(Duration::ZERO, |uptime| uptime.uptime_duration());
    let table =
        conntrack::statistics().get().map(|now| conntrack_between(Statistics::default(), *now, uptime));
    totals.reading(table)
}

#[derive(Default)]
pub(crate) struct Meter {
    soak: Option<Window>,
}

impl Meter {
    pub fn read(&mut self, span: Span, latency: impl FnOnce() -> Option<Latency>) -> Reading {
        match span {
            Span::SinceStart => so_far(latency()),
            Span::Instant => Window::open().read(None),
            Span::Soak(mode) => {
                self.soak.get_or_insert_with(Window::open).read(latency().filter(|one| one.mode == mode))
            }
        }
    }
}

/// Counts only what happens after it opens.
struct Window {
    opened: Instant,
    /// Earlier readings, each with its time since `opened`.
    conntrack: VecDeque<(Duration, Statistics)>,
    last: Option<Latency>,
    totals: Totals,
}

impl Window {
    fn open() -> Window {
        Window { opened: Instant::now(), conntrack: VecDeque::new(), last: None, totals: Totals::default() }
    }

    fn read(&mut self, latency: Option<Latency>) -> Reading {
        latency.into_iter().for_each(|latency| self.absorb(latency));
        let table = conntrack::statistics().get().map(|now| self.lately(self.opened.elapsed(), *now));
        self.totals.reading(table)
    }

    /// Since the latest reading that is old enough for a rate, so that a burst passes and a late rise shows.
    fn lately(&mut self, at: Duration, now: Statistics) -> ConntrackUse {
        self.conntrack.push_back((at, now));
        while self.conntrack.get(1).is_some_and(|(then, _)| at - *then >= SHORTEST_RATE) {
            self.conntrack.pop_front();
        }
        let (then, earlier) = self.conntrack[0];
        conntrack_between(earlier, now, at - then)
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

    fn reading(&self, conntrack: Option<ConntrackUse>) -> Reading {
        Reading {
            sync: P99::of(&self.sync),
            programming: P99::of(&self.programming),
            conntrack,
            probes: Vec::new(),
        }
    }
}

fn conntrack_between(then: Statistics, now: Statistics, period: Duration) -> ConntrackUse {
    // The kernel counts a failed insert as a drop too.
    let drops = |table: Statistics| table.early_drop + table.drop.saturating_sub(table.insert_failed);
    ConntrackUse {
        entries: now.entries,
        drops: drops(now).saturating_sub(drops(then)),
        failed_inserts: now.insert_failed.saturating_sub(then.insert_failed),
        period,
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_kube_proxy::Histogram;
    use proxyshift_model::{Family, Mode};

    use super::*;

    #[test]
    fn a_burst_leaves_the_rate_and_a_late_rise_enters_it() {
        let mut window = Window::open();
        for (at, total, expected) in [
            (0, 7, (0, 0)),
            (5, 107, (100, 5)),
            (10, 107, (100, 10)),
            (15, 107, (0, 10)),
            (3000, 107, (0, 2985)),
            (3010, 157, (50, 10)),
        ] {
            let table = window.lately(
                Duration::from_secs(at),
                Statistics { insert_failed: total, ..Statistics::default() },
            );
            assert_eq!((table.failed_inserts, table.period.as_secs()), expected, "at {at} s");
        }
    }

    #[test]
    fn no_kube_proxys_first_sync_is_counted() {
        let mut window = Window::open();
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
