//! The few series that we need from kube-proxy's `/metrics`.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, Read},
};

use jiff::Timestamp;
use proxyshift_model::{Family, Mode, Release, SyncState};

const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
const LAST_QUEUED: &str = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds";
/// kube-proxy's longest histogram has 81.
const MOST_BUCKETS: usize = 256;
/// Longer lines are of other series, and are passed over.
const LONGEST_LINE: u64 = 4096;
/// Above this a float is no exact count, and counts could overflow when they are added up.
const LARGEST_VALUE: f64 = (1u64 << 53) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LatencyKind {
    Sync,
    NetworkProgramming,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub sum: f64,
    pub count: u64,
    /// Upper bounds, rising, with cumulative counts.
    pub buckets: Vec<(f64, u64)>,
}

/// One kube-proxy's latency histograms, counted from its start.
#[derive(Clone, Debug, PartialEq)]
pub struct Latency {
    /// Differs from one kube-proxy process to the next.
    pub instance: u64,
    pub mode: Mode,
    /// The family is `None` in releases that do not tell the two apart.
    pub histograms: BTreeMap<(LatencyKind, Option<Family>), Histogram>,
    /// When it last asked itself for a sync.
    pub last_queued: BTreeMap<Option<Family>, Timestamp>,
}

#[derive(Debug, Default)]
pub struct Metrics {
    pub release: Option<Release>,
    pub histograms: BTreeMap<(LatencyKind, Option<Family>), Histogram>,
    pub last_queued: BTreeMap<Option<Family>, Timestamp>,
    last_sync: BTreeMap<Option<Family>, Option<Timestamp>>,
}

impl Metrics {
    pub fn read(page: &mut dyn BufRead) -> io::Result<Metrics> {
        let (mut metrics, mut line) = (Metrics::default(), Vec::new());
        while page.take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            if line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
                page.skip_until(b'\n')?;
            } else if line.starts_with(b"kube") {
                metrics.take(String::from_utf8_lossy(&line).trim_end());
            }
            line.clear();
        }
        Ok(metrics)
    }

    /// A labelled gauge has no series until its first sync, whereas the shared one starts at 0.
    pub fn sync(&self) -> SyncState {
        let of = |family| self.last_sync.get(&Some(family)).copied().flatten();
        match self.last_sync.get(&None) {
            Some(&last) => SyncState::Shared { last },
            None => SyncState::PerFamily { ipv4: of(Family::V4), ipv6: of(Family::V6) },
        }
    }

    fn take(&mut self, line: &str) -> Option<()> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let value = value.parse::<f64>().ok().filter(|value| (0.0..=LARGEST_VALUE).contains(value))?;
        let family = match label(labels, "ip_family") {
            Some(text) => Some(Family::ALL.into_iter().find(|family| family.as_str() == text)?),
            None => None,
        };
        let time = || Timestamp::from_millisecond((value * 1000.0) as i64).ok().filter(|_| value > 0.0);
        if name == "kubernetes_build_info" {
            self.release = Release::parse(label(labels, "git_version")?);
        } else if name == LAST_SYNC {
            self.last_sync.insert(family, time());
        } else if name == LAST_QUEUED {
            self.last_queued.insert(family, time()?);
        } else {
            let (kind, part) = match name.rsplit_once('_')? {
                ("kubeproxy_sync_proxy_rules_duration_seconds", part) => (LatencyKind::Sync, part),
                ("kubeproxy_network_programming_duration_seconds", part) => {
                    (LatencyKind::NetworkProgramming, part)
                }
                _ => return None,
            };
            let histogram = self.histograms.entry((kind, family)).or_default();
            match part {
                "sum" => histogram.sum = value,
                "count" => histogram.count = value as u64,
                "bucket" if histogram.buckets.len() < MOST_BUCKETS => {
                    let below = histogram.buckets.last().map_or(f64::NEG_INFINITY, |(bound, _)| *bound);
                    let bound = label(labels, "le")?.parse().ok().filter(|bound| *bound > below)?;
                    histogram.buckets.push((bound, value as u64));
                }
                _ => {}
            }
        }
        Some(())
    }
}

/// No value of the series read here holds a quote.
fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let mut parts = labels.split('"');
    while let (Some(key), Some(value)) = (parts.next(), parts.next()) {
        if key.trim_matches([',', '=']) == name {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(page: &str) -> Metrics {
        Metrics::read(&mut page.as_bytes()).unwrap()
    }

    #[test]
    fn only_a_set_gauge_shows_a_sync() {
        let time = Timestamp::from_millisecond(1_798_178_003_500).ok();
        for (sample, expected) in [
            ("{ip_family=\"IPv6\"} 1.7981780035e+09", SyncState::PerFamily { ipv4: None, ipv6: time }),
            (" 1.7981780035e+09", SyncState::Shared { last: time }),
            (" 0", SyncState::Shared { last: None }),
            (" NaN", SyncState::PerFamily { ipv4: None, ipv6: None }),
            ("_queued 5", SyncState::PerFamily { ipv4: None, ipv6: None }),
        ] {
            assert_eq!(read(&format!("{LAST_SYNC}{sample}\n")).sync(), expected, "{sample}");
        }
    }

    #[test]
    fn an_overlong_or_garbled_line_hides_no_other_and_forges_none() {
        let long = format!("{}{LAST_QUEUED} 5\n", " ".repeat(LONGEST_LINE as usize));
        let page = [long.as_bytes(), b"kube\xff 1\n", LAST_SYNC.as_bytes(), b" 7\r\n"].concat();
        let metrics = Metrics::read(&mut &page[..]).unwrap();
        assert_eq!((metrics.sync().latest(), metrics.last_queued.len()), (Timestamp::from_second(7).ok(), 0));
    }

    #[test]
    fn a_queued_change_is_no_sync() {
        let metrics = read(&format!("{LAST_QUEUED}{{ip_family=\"IPv4\"}} 5\n{LAST_QUEUED} 0\n"));
        assert_eq!(metrics.last_queued, [(Some(Family::V4), Timestamp::from_second(5).unwrap())].into());
        assert_eq!(metrics.sync().latest(), None);
    }

    #[test]
    fn histograms_and_the_release_are_read() {
        let metrics = read(
            r#"# TYPE kubeproxy_sync_proxy_rules_duration_seconds histogram
kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv4",le="0.001"} 1
kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family="IPv4",le="+Inf"} 2e+06
kubeproxy_sync_proxy_rules_duration_seconds_sum{ip_family="IPv4"} 0.5
kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"} 2e+06
kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv6"} 9
kubernetes_build_info{compiler="gc, or not",git_version="v1.31.4+k3s1",major="1"} 1
"#,
        );
        let buckets = vec![(0.001, 1), (f64::INFINITY, 2_000_000)];
        let expected =
            ((LatencyKind::Sync, Some(Family::V4)), Histogram { sum: 0.5, count: 2_000_000, buckets });
        assert_eq!(metrics.histograms, [expected].into());
        assert_eq!(metrics.release, Some(Release::new(1, 31, 4)));
    }
}
