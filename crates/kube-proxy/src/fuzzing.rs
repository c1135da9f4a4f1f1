//! The entry point for `fuzz/`. It says whether it understood its input.

use crate::metrics::Metrics;

/// A `/metrics` page. Whatever it holds, the agent can add up its histograms and serve them.
pub fn metrics(mut page: &[u8]) -> bool {
    let Ok(metrics) = Metrics::read(&mut page) else { return false };
    for histogram in metrics.histograms.values() {
        assert!(histogram.buckets.is_sorted_by(|low, high| low.0 < high.0));
        let mut counts = histogram.buckets.iter().map(|(_, count)| *count);
        assert!(counts.try_fold(histogram.count, u64::checked_add).is_some() && histogram.sum.is_finite());
    }
    metrics.sync().latest().is_some() && metrics.release.is_some()
}

#[cfg(test)]
#[path = "../../../fuzz/replay.rs"]
mod replay;

#[test]
fn metrics_survives_mutation() {
    replay::replay("metrics", metrics);
}
