//! `cargo lab bench`: proxyshift and the stock tool, side by side on the same state.

mod agent;
mod check;
mod connections;
mod cost;
mod fleet;
mod flow_client;
mod handover;
mod ipvs_flows;
mod ipvs_inspect;
mod live;
mod stage;
mod tcp_flows;
mod tools;

use std::{cell::LazyCell, thread::available_parallelism, time::Duration};

pub(crate) use agent::open_flows;
use clap::ValueEnum;
pub(crate) use connections::connect;
pub(crate) use cost::measure;
pub(crate) use flow_client::{ask_flows, watch_flows};
use stage::{Rules, Stage};
pub(crate) use tcp_flows::{hold_tcp_flows, serve_tcp_flows, watch_tcp_flows};

/// Which comparisons to run, and at what sizes.
#[derive(clap::Args)]
pub struct Bench {
    /// What to measure
    #[arg(value_enum, default_values = ["tools", "check", "handover", "standby"])]
    parts: Vec<Part>,
    /// How many Services, each with 5 endpoints
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=12_000))]
    services: Vec<usize>,
    /// A short command's figure is the median of so many runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Every other part, at the sizes of docs/performance.md. It takes hours
    All,
    /// inspect and cleanup
    Tools,
    /// How long a cleanup keeps another program's write waiting
    Stall,
    /// check, with its rehearsal
    Check,
    /// Connections lost between iptables and nftables modes
    Handover,
    /// The same while pods are replaced, and kube-proxy is away for 30 s
    Rolling,
    /// 100,000 connections through handovers, while pods are replaced
    Endurance,
    /// How soon an endpoint's change reaches the standby
    Follow,
    /// How soon the standby steps aside, and how soon a fault of real traffic turns the node back
    Reaction,
    /// Connections lost in leaving ipvs mode
    Ipvs,
    /// inspect in ipvs mode
    IpvsInspect,
    /// The carry-over of 100,000 UDP flows on 1,000 virtual servers
    Carry,
    /// The same on one virtual server
    CarryOne,
    /// 100,000 TCP connections, on 1,000 virtual servers
    CarryTcp,
    /// The same on one
    CarryTcpOne,
    /// The cost of arming a node
    Standby,
    /// A new connection's cost through the standby, and with the witness
    Connections,
    /// The agent beside node_exporter, for four minutes or more
    Idle,
    /// The agent, with an endpoint change every second
    Churn,
    /// Its memory and descriptors through an hour of that
    Hour,
    /// A scrape, with 200,000 conntrack entries
    Scrape,
    /// The plugin's status on 5,000 Nodes
    Fleet,
    /// The controller on 5,000 Nodes
    Controller,
}

impl Part {
    fn sizes(self) -> &'static [usize] {
        match self {
            Part::All => &[],
            Part::Tools | Part::IpvsInspect | Part::Standby => &[100, 1000, 10_000],
            Part::Check => &[100, 10_000],
            Part::Stall => &[1000, 10_000],
            Part::Handover => &[1000, 5000],
            Part::Rolling | Part::Reaction | Part::Connections => &[1000],
            Part::Follow | Part::Churn => &[10_000],
            _ => &[100],
        }
    }
}

impl Bench {
    pub fn run(&self) {
        if self.parts.contains(&Part::All) {
            let alone =
                |&part: &Part| Bench { parts: vec![part], services: part.sizes().into(), runs: self.runs };
            return Part::value_variants()[1..].iter().map(alone).for_each(|bench| bench.run());
        }
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        println!("Linux {}, {} cores\n", kernel.trim(), available_parallelism().map_or(1, usize::from));
        let runs = self.runs.into();
        for (n, &services) in self.services.iter().enumerate() {
            let stage = LazyCell::new(|| Stage::new(services));
            for part in &self.parts {
                match part {
                    Part::Tools => tools::compare(&stage, runs),
                    Part::All => {}
                    Part::Stall => tools::stall(&stage),
                    Part::Hour => agent::hour(&stage),
                    Part::Check => check::measure(&stage, runs),
                    Part::Handover => handover::compare(&stage),
                    Part::Rolling => live::rolling(&stage),
                    Part::Endurance => live::endurance(&stage),
                    Part::Follow => live::follow(&stage),
                    Part::Reaction => live::reaction(&stage, runs),
                    Part::Standby => handover::standby(&stage, runs),
                    Part::Connections => connections::compare(&stage),
                    Part::Idle => agent::idle(&stage),
                    Part::Churn => [Rules::Legacy, Rules::Nftables]
                        .into_iter()
                        .for_each(|rules| agent::churn(&stage, rules)),
                    Part::Scrape => agent::scrape(&stage),
                    Part::IpvsInspect => ipvs_inspect::compare(services, runs),
                    // The rest have sizes of their own.
                    _ if n > 0 => continue,
                    Part::Ipvs => handover::compare_ipvs(),
                    Part::Carry => ipvs_flows::carry(1000),
                    Part::CarryOne => ipvs_flows::carry(1),
                    Part::CarryTcp => ipvs_flows::carry_tcp(1000),
                    Part::CarryTcpOne => ipvs_flows::carry_tcp(1),
                    Part::Fleet => fleet::status(runs),
                    Part::Controller => fleet::controller(),
                }
                println!();
            }
        }
    }
}

fn milliseconds(time: Duration) -> String {
    format!("{:.0}", time.as_secs_f64() * 1e3)
}
