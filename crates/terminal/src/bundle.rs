//! How the command `bundle` ends.

use std::{collections::BTreeMap, path::Path};

use serde_json::json;

use crate::{Exit, Format, GOOD, WARN};

/// `missing` are the parts that could not be had, with the reasons.
pub fn saved<'a>(file: &Path, missing: impl Iterator<Item = (&'a str, String)>, format: Format) -> Exit {
    let (file, missing) = (file.to_string_lossy(), BTreeMap::from_iter(missing));
    format.print(
        || json!({ "file": file, "missing": missing }),
        |page| {
            missing.iter().for_each(|(name, why)| page.line(WARN, format!("It lacks {name}: {why}")));
            page.line(GOOD, format!("Wrote {file}. It has no token or key, but it maps the node's network: share it with care."));
        },
    );
    if missing.is_empty() { Exit::Done } else { Exit::CouldNotCheck }
}
