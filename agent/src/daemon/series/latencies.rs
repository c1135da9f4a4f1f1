use std::collections::BTreeMap;

use proxyshift_kube_proxy::{Histogram, Latency, LatencyKind};
use proxyshift_model::{Family, Mode};

/// kube-proxy's histograms, summed over all the kube-proxies that this agent has seen.
#[derive(Clone, Debug, Default)]
pub struct Latencies(BTreeMap<(LatencyKind, Mode, Option<Family>), Series>);

#[derive(Clone, Debug)]
struct Series {
    total: Histogram,
    /// The latest reading, and the kube-proxy that it came from.
    last: Histogram,
    instance: u64,
}

impl Latencies {
    pub fn absorb(&mut self, Latency { instance, mode, histograms, .. }: Latency) {
        for ((kind, family), reading) in histograms {
            let buckets = reading.buckets.iter().map(|(bound, _)| (*bound, 0)).collect();
            let total = Histogram { buckets, ..Histogram::default() };
            let new = Series { total, last: Histogram::default(), instance };
            self.0.entry((kind, mode, family)).or_insert(new).add(instance, reading);
        }
    }

    pub fn of(&self, wanted: LatencyKind) -> impl Iterator<Item = (Mode, Option<Family>, &Histogram)> {
        let matching = self.0.iter().filter(move |((kind, ..), _)| *kind == wanted);
        matching.map(|((_, mode, family), series)| (*mode, *family, &series.total))
    }
}

impl Series {
    /// The bounds stay those first seen, even if an upgrade of kube-proxy changes its own.
    fn add(&mut self, instance: u64, reading: Histogram) {
        if instance != self.instance || reading.count < self.last.count {
            self.last = Histogram::default();
        }
        let at_most = |histogram: &Histogram, bound: f64| {
            histogram.buckets.iter().rfind(|(upper, _)| *upper <= bound).map_or(0, |(_, count)| *count)
        };
        for (bound, count) in &mut self.total.buckets {
            *count =
                count.saturating_add(at_most(&reading, *bound).saturating_sub(at_most(&self.last, *bound)));
        }
        self.total.count = self.total.count.saturating_add(reading.count - self.last.count);
        self.total.sum += (reading.sum - self.last.sum).max(0.0);
        (self.last, self.instance) = (reading, instance);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn histogram(bound: f64, below: u64, count: u64) -> Histogram {
        Histogram { sum: count as f64, count, buckets: vec![(bound, below), (f64::INFINITY, count)] }
    }

    #[test]
    fn totals_count_each_observation_once() {
        let mut latencies = Latencies::default();
        for (instance, reading, total) in [
            (1, histogram(1.0, 1, 2), histogram(1.0, 1, 2)),
            (1, histogram(1.0, 1, 2), histogram(1.0, 1, 2)),
            (1, histogram(1.0, 2, 3), histogram(1.0, 2, 3)),
            // A successor that has already overtaken it.
            (2, histogram(1.0, 4, 5), histogram(1.0, 6, 8)),
            (2, histogram(1.0, 1, 1), histogram(1.0, 7, 9)),
            (3, histogram(0.5, 1, 2), histogram(1.0, 8, 11)),
            (4, histogram(2.0, 1, 1), histogram(1.0, 8, 12)),
        ] {
            let histograms = [((LatencyKind::Sync, None), reading)].into();
            latencies.absorb(Latency { instance, mode: Mode::Ipvs, histograms, last_queued: [].into() });
            assert_eq!(latencies.of(LatencyKind::Sync).collect::<Vec<_>>(), [(Mode::Ipvs, None, &total)]);
        }
    }
}
