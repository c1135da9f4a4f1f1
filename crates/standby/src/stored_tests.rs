use crate::Routes;

#[test]
fn every_stored_version_opens_whole() {
    proxyshift_stored::assert_opens::<Routes>();
}
