//! `cargo lab bench`: proxyshift and the stock tool, side by side on the same state.

mod cost;
mod tools;

use std::{thread::available_parallelism, time::Duration};

pub(crate) use cost::measure;

/// Which comparisons to run, and at what sizes.
#[derive(clap::Args)]
pub struct Bench {
    /// How many Services, each with 5 endpoints
    #[arg(long, value_delimiter = ',', default_value = "100,1000")]
    services: Vec<usize>,
    /// Each figure is the median of so many runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
}

impl Bench {
    pub fn run(&self) {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        println!(
            "Linux {}, {} cores, median of {}\n",
            kernel.trim(),
            available_parallelism().map_or(1, usize::from),
            self.runs
        );
        tools::heading();
        for &services in &self.services {
            tools::compare(services, self.runs.into());
        }
    }
}

fn milliseconds(time: Duration) -> String {
    format!("{:.0}", time.as_secs_f64() * 1e3)
}
