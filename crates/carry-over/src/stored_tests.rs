use crate::flows::FlowBatch;

#[test]
fn every_stored_version_opens_whole() {
    proxyshift_stored::assert_opens::<FlowBatch>();
}
