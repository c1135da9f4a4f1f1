use std::path::Path;

use proxyshift_model::{Mode, Observation};

#[derive(Debug, Default)]
pub(crate) struct HostFacts {}

impl HostFacts {
    pub fn gather(_host_root: &Path, _target: Mode, _observation: &Observation) -> HostFacts {
        HostFacts {}
    }
}
