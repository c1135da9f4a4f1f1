use proxyshift_model::{NodeRecord, Status};
use proxyshift_stored::{assert_annotation_opens, assert_opens};
use serde_json::Value;

use crate::daemon::ledger::Ledger;

#[test]
fn every_stored_version_opens_whole() {
    assert_opens::<Ledger>();
}

#[test]
fn every_schema_of_the_annotations_opens_whole() {
    let schema = |fresh: String| {
        serde_json::from_value(serde_json::from_str::<Value>(&fresh).unwrap()["schema"].take()).unwrap()
    };
    let status = schema(Status::begin("check", jiff::Timestamp::UNIX_EPOCH).to_annotation());
    assert_annotation_opens("status-annotation", status, |text| {
        Some(Status::from_annotation(text)?.to_annotation())
    });
    assert_annotation_opens("agent-annotation", schema(NodeRecord::default().to_annotation()), |text| {
        Some(NodeRecord::from_annotation(text)?.to_annotation())
    });
}
