//! A scrape encodes the worker's view and the conntrack counters. It reads no rules and no flows.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use proxyshift_cluster::FaultKind;
use proxyshift_kernel::{
    Source,
    conntrack::{self, Statistics},
};
use proxyshift_kube_proxy::LatencyKind;
use proxyshift_model::{Action, Family, Mode, ObjectKind, Observation, ResidueCount, Severity};

use super::{
    View,
    series::{family, gauge, help},
};

#[derive(Debug)]
struct Scrape {
    view: View,
    connected: Option<bool>,
    conntrack: Option<Statistics>,
}

pub fn render(view: View, connected: Option<bool>) -> Result<String, fmt::Error> {
    let conntrack = match conntrack::statistics() {
        Source::Present(statistics) => Some(statistics),
        Source::Absent | Source::Unreadable(_) => None,
    };
    let mut registry = Registry::with_prefix("proxyshift");
    registry.register_collector(Box::new(Scrape { view, connected, conntrack }));
    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.conntrack(&mut out)?;
        self.kube_proxy(&mut out)?;
        self.placement(&mut out)?;
        self.programmed(&mut out)?;
        self.residue(&mut out)?;
        self.checks(&mut out)?;
        self.latencies(&mut out)?;
        self.view.handovers.encode(&mut out)?;
        self.agent(&mut out)
    }
}

impl Scrape {
    fn conntrack(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Some(table) = &self.conntrack else { return Ok(()) };
        for (name, value) in [("conntrack_entries", table.entries), ("conntrack_entries_limit", table.limit)]
        {
            family(out, name, [(vec![], gauge(value))])?;
        }
        for (name, value) in [
            ("conntrack_drop", table.drop),
            ("conntrack_early_drop", table.early_drop),
            ("conntrack_insert_failed", table.insert_failed),
            ("conntrack_invalid", table.invalid),
        ] {
            family(out, name, [(vec![], ConstCounter::new(value))])?;
        }
        Ok(())
    }

    fn kube_proxy(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Some(observation) = self.known_observation() else { return Ok(()) };
        let one_of =
            |chosen| Mode::ALL.map(|mode| (vec![("mode", mode.to_string())], gauge(chosen == Some(mode))));
        family(out, "mode", one_of(observation.running_mode()))?;
        let Some(proxy) = observation.proxy() else { return Ok(()) };
        let configured = proxy.configured.iter().flat_map(|configured| one_of(Some(configured.mode)));
        family(out, "configured_mode", configured)?;
        let syncs = Family::ALL.into_iter().filter_map(|ip| {
            Some((vec![("ip_family", ip.to_string())], ConstGauge::new(proxy.sync.last(ip)?.as_second())))
        });
        family(out, "last_sync_timestamp_seconds", syncs)?;
        let queued = Family::ALL.into_iter().filter_map(|ip| {
            let time = self.view.last_queued.get(&Some(ip)).or(self.view.last_queued.get(&None))?;
            Some((vec![("ip_family", ip.to_string())], ConstGauge::new(time.as_second())))
        });
        family(out, "last_queued_timestamp_seconds", queued)
    }

    fn placement(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let count = self.view.record.kube_proxies.map(|count| (vec![], gauge(count as u64)));
        family(out, "kube_proxy_processes", count)?;
        let Some(faults) = self.view.split.get().map(|split| split.faults()) else { return Ok(()) };
        let series = FaultKind::ALL.map(|kind| {
            (vec![("fault", kind.as_str().into())], gauge(faults.iter().any(|fault| fault.kind == kind)))
        });
        family(out, "split_fault", series)
    }

    fn programmed(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Some(planes) = &self.view.programmed else { return Ok(()) };
        let cells = Mode::ALL.into_iter().flat_map(|mode| Family::ALL.map(|ip| (mode, ip)));
        let series = cells.map(|(mode, ip)| {
            let present = planes.iter().any(|plane| (plane.mode, plane.family) == (mode, ip));
            (vec![("mode", mode.to_string()), ("ip_family", ip.to_string())], gauge(present))
        });
        family(out, "programmed_mode", series)
    }

    fn residue(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Some(Ok(counts)) = &self.view.residue else { return Ok(()) };
        let series = |field: fn(&ResidueCount) -> usize| {
            let cells = Mode::ALL.into_iter().flat_map(|mode| ObjectKind::ALL.map(|kind| (mode, kind)));
            cells.map(move |(mode, kind)| {
                let total: usize =
                    counts.iter().filter(|c| (c.mode, c.kind) == (mode, kind)).map(field).sum();
                (vec![("mode", mode.to_string()), ("kind", kind.as_str().into())], gauge(total as u64))
            })
        };
        family(out, "residue_objects", series(|c| c.objects))?;
        family(out, "residue_catching_objects", series(|c| c.catching))
    }

    fn checks(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let Some(report) = self.view.waived_preflight() else { return Ok(()) };
        let series = report.findings.iter().flat_map(|finding| {
            Severity::ALL.map(|status| {
                (
                    vec![("check", finding.id.clone()), ("status", status.to_string())],
                    gauge(finding.status == status),
                )
            })
        });
        family(out, "check_status", series)
    }

    fn latencies(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        for (kind, name) in [
            (LatencyKind::Sync, "sync_duration_seconds"),
            (LatencyKind::NetworkProgramming, "network_programming_duration_seconds"),
        ] {
            let mut metric = out.encode_descriptor(name, help(name), None, MetricType::Histogram)?;
            for (mode, ip, histogram) in self.view.latencies.of(kind) {
                // The encoder wants each bucket's own count, and accumulates them itself.
                let own = histogram.buckets.iter().scan(0, |below, &(bound, count)| {
                    Some((bound, count.saturating_sub(std::mem::replace(below, count))))
                });
                let labels = [("mode", mode.as_str()), ("ip_family", ip.map_or("all", Family::as_str))];
                let (sum, count, buckets) = (histogram.sum, histogram.count, own.collect::<Vec<_>>());
                metric.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
            }
        }
        Ok(())
    }

    fn agent(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let view = &self.view;
        let sources = [
            ("conntrack", Some(self.conntrack.is_some())),
            ("kube_proxy", Some(self.known_observation().is_some())),
            ("residue", Some(matches!(view.residue, Some(Ok(_))))),
            ("handover", Some(!view.handovers.journal_unreadable)),
            ("api", self.connected),
        ];
        let sources =
            sources.into_iter().filter_map(|(name, up)| Some((vec![("source", name.into())], gauge(up?))));
        family(out, "source_up", sources)?;
        let requests = view.requests.iter().map(|((action, phase), count)| {
            let action = action.map_or("invalid", Action::as_str);
            (vec![("action", action.into()), ("phase", phase.to_string())], ConstCounter::new(*count))
        });
        family(out, "requests", requests)?;
        family(out, "scans", [(vec![], ConstCounter::new(view.scans))])?;
        let seconds = ConstCounter::new(view.scan_time.as_secs_f64());
        family(out, "scan_cpu_seconds", [(vec![], seconds)])?;
        let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
        family(out, "build_info", [(version, gauge(true))])
    }

    fn known_observation(&self) -> Option<&Observation> {
        self.view.observation.as_ref().filter(|observation| !matches!(observation, Observation::Unknown(_)))
    }
}
