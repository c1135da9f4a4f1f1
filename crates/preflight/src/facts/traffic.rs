use std::path::Path;

use proxyshift_dataplane::Assessment;
use proxyshift_model::Observation;

#[derive(Debug, Default)]
pub(crate) struct TrafficFacts {}

impl TrafficFacts {
    pub fn gather(_host_root: &Path, _observation: &Observation, _assessment: &Assessment) -> TrafficFacts {
        TrafficFacts {}
    }
}
