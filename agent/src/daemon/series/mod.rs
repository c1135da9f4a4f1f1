//! The metrics that accumulate between scrapes, and how any is encoded.

mod handovers;
mod latencies;

use std::{collections::HashMap, fmt, sync::LazyLock};

pub use handovers::Handovers;
pub use latencies::Latencies;
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::gauge::ConstGauge,
};

/// Every value comes from a closed set, so none needs escaping.
pub type Labels = Vec<(&'static str, String)>;

/// From the manual's tables, so that the two cannot differ.
pub fn help(name: &str) -> &'static str {
    static MEANINGS: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
        let rows = include_str!("../../../../docs/reference/metrics.md").lines();
        let cells = rows.filter_map(|row| row.strip_prefix("| `")?.strip_suffix(" |")?.split_once('`'));
        cells
            .filter_map(|(name, rest)| Some((name.trim_end_matches("_total"), rest.rsplit("| ").next()?)))
            .collect()
    });
    MEANINGS.get(name).copied().unwrap_or_default()
}

pub fn family<M: EncodeMetric>(
    out: &mut DescriptorEncoder,
    name: &str,
    series: impl IntoIterator<Item = (Labels, M)>,
) -> fmt::Result {
    let mut series = series.into_iter().peekable();
    let Some((labels, first)) = series.peek() else { return Ok(()) };
    let mut metric = out.encode_descriptor(name, help(name), None, first.metric_type())?;
    if labels.is_empty() {
        return first.encode(metric);
    }
    series.try_for_each(|(labels, value)| value.encode(metric.encode_family(&labels)?))
}

pub fn gauge(value: impl Into<u64>) -> ConstGauge<i64> {
    ConstGauge::new(value.into().try_into().unwrap_or(i64::MAX))
}
