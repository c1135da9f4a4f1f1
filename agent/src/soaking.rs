//! What a move is judged by once it has arrived.

use std::time::Duration;

use proxyshift_handover::Soak;
use proxyshift_model::{Criteria, period};

#[derive(clap::Args, Clone, Debug)]
pub struct Soaking {
    /// Watch the signals for so long afterwards, and roll back on a lasting breach; 0 only reports them [default: real traffic alone, for 5s]
    #[arg(long, value_name = "DURATION", value_parser = period, help_heading = "Signals")]
    soak: Option<Duration>,

    /// How long a signal must stay regressed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = period, help_heading = "Signals")]
    breach_for: Duration,

    /// Samples that a p99 needs, before and after
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..), help_heading = "Signals")]
    min_samples: u64,

    /// A p99 may grow by this factor
    #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = at_least::<1>, help_heading = "Signals")]
    latency_ratio: f64,

    /// A p99 may always grow by this much
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = period, help_heading = "Signals")]
    latency_slack: Duration,

    /// Conntrack's entries, drops and failed inserts may grow by this factor
    #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = at_least::<1>, help_heading = "Signals")]
    conntrack_ratio: f64,

    /// Its entries may always grow by this many
    #[arg(long, value_name = "N", default_value_t = 10_000, help_heading = "Signals")]
    entries_slack: u64,

    /// Its drops and failed inserts may always grow by this many a second
    #[arg(long, value_name = "N", default_value = "1", value_parser = at_least::<0>, help_heading = "Signals")]
    rate_slack: f64,
}

impl Soaking {
    pub fn settings(&self) -> Soak {
        let Soaking {
            min_samples,
            latency_ratio,
            latency_slack,
            conntrack_ratio,
            entries_slack,
            rate_slack,
            ..
        } = *self;
        let criteria = Criteria {
            min_samples,
            latency_ratio,
            latency_slack,
            conntrack_ratio,
            entries_slack,
            rate_slack,
        };
        Soak { breach_for: self.breach_for, criteria, ..Soak::default() }.lasting(self.soak)
    }
}

fn at_least<const LEAST: u8>(text: &str) -> anyhow::Result<f64> {
    let number = text.trim().parse::<f64>().ok();
    number
        .filter(|number| number.is_finite() && *number >= LEAST.into())
        .ok_or_else(|| anyhow::anyhow!("it must be a number, {LEAST} or more"))
}
