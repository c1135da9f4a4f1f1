//! The metrics that accumulate between scrapes, and how any is encoded.

mod handovers;
mod latencies;

use std::fmt;

pub use handovers::Handovers;
pub use latencies::Latencies;
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::gauge::ConstGauge,
};

/// Every value comes from a closed set, so none needs escaping.
pub type Labels = Vec<(&'static str, String)>;

pub fn family<M: EncodeMetric>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels, M)>,
) -> fmt::Result {
    let mut series = series.into_iter().peekable();
    let Some((labels, first)) = series.peek() else { return Ok(()) };
    let mut metric = out.encode_descriptor(name, help, None, first.metric_type())?;
    if labels.is_empty() {
        return first.encode(metric);
    }
    series.try_for_each(|(labels, value)| value.encode(metric.encode_family(&labels)?))
}

pub fn gauge(value: impl Into<u64>) -> ConstGauge<i64> {
    ConstGauge::new(value.into().try_into().unwrap_or(i64::MAX))
}
