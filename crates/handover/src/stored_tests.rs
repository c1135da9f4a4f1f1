use proxyshift_stored::assert_opens;

use crate::{
    Served,
    baseline::Baseline,
    carry::Slice,
    journal::{History, Journal},
};

#[test]
fn every_stored_version_opens_whole() {
    assert_opens::<Baseline>();
    assert_opens::<History>();
    assert_opens::<Journal>();
    assert_opens::<Served>();
    assert_opens::<Slice>();
}
