use proxyshift_stored::assert_opens;

use crate::{backup::Backup, journal::Journal};

#[test]
fn every_stored_version_opens_whole() {
    assert_opens::<Backup>();
    assert_opens::<Journal>();
}
