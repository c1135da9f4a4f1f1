//! The entry point for `fuzz/`. It says whether it understood its input.

use std::path::Path;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{Document, document};

#[derive(Serialize, Deserialize)]
struct Backup {
    boot_id: String,
    #[serde(skip_serializing, rename = "plan")]
    _plan: Option<IgnoredAny>,
}

impl Document for Backup {
    const KIND: &'static str = "backup";
    const VERSION: u32 = 1;
}

/// A stored file without its checksum, which no fuzzer would guess. It is read as it is, and with the right one.
pub fn document(bytes: &[u8]) -> bool {
    let decode = |bytes| document::decode::<Backup>(Path::new("file"), bytes);
    let _ = decode(bytes.to_vec());
    let checksum = format!("{:08x}\n", crc32fast::hash(bytes));
    let Ok((backup, attachment)) = decode([bytes, checksum.as_bytes()].concat()) else { return false };
    assert!(bytes.ends_with(&attachment));

    let mut again = Vec::new();
    document::encode(&mut again, &backup, &attachment).unwrap();
    assert!(decode(again).is_ok_and(|(same, rest)| same.boot_id == backup.boot_id && rest == attachment));
    true
}

#[cfg(test)]
#[path = "../../../fuzz/replay.rs"]
mod replay;

#[test]
fn document_survives_mutation() {
    replay::replay("document", document);
}
