use proxyshift_handover::{Baseline, Journal, LastMove};
use proxyshift_model::History;
use proxyshift_stored::assert_opens;

use crate::{records::Stored, server_address::Remembered, switch::WasSplit};

#[test]
fn every_stored_version_opens_whole() {
    assert_opens::<Stored<Baseline>>();
    assert_opens::<Stored<LastMove>>();
    assert_opens::<Stored<Journal>>();
    assert_opens::<Stored<History>>();
    assert_opens::<Remembered>();
    assert_opens::<WasSplit>();
}
