//! The entry point for `fuzz/`. It says whether it understood its input.

use crate::{NodeRecord, Request, Status, printable};

/// The value of a request, status or agent annotation.
pub fn annotation(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let request = text.parse::<Request>();
    let shown = request.as_ref().map_or_else(ToString::to_string, ToString::to_string);
    assert_eq!(printable(&shown), shown);
    assert!(request.is_err() || shown.parse() == request);

    let status = Status::from_annotation(&text).map(|status| status.to_annotation());
    assert!(
        status.as_ref().is_none_or(|again| again.len() < 8 << 10 && Status::from_annotation(again).is_some())
    );
    let record = NodeRecord::from_annotation(&text).map(|record| record.to_annotation());
    assert!(record.as_ref().is_none_or(|again| NodeRecord::from_annotation(again).is_some()));
    request.is_ok() || status.is_some() || record.is_some()
}

#[cfg(test)]
#[path = "../../../fuzz/replay.rs"]
mod replay;

#[test]
fn annotation_survives_mutation() {
    replay::replay("annotation", annotation);
}
