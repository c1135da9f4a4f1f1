//! What earlier releases stored, from `tests/fixtures/stored/KIND/VERSION`, and proof that this one opens it whole.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use proxyshift_state::{Document, StateDir};
use serde_json::Value;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Fixture {
    pub path: PathBuf,
    pub version: u32,
    pub bytes: Vec<u8>,
}

/// Those of every version up to `latest`. Panics if a version has none.
pub fn fixtures(kind: &str, latest: u32) -> Vec<Fixture> {
    let of_version = |version| {
        let directory = format!("tests/fixtures/stored/{kind}/{version}");
        let paths = entries(&Path::new(ROOT).join(&directory));
        assert!(!paths.is_empty(), "{directory} has no fixture: docs/architecture.md says how to add one");
        paths.into_iter().map(move |path| Fixture { bytes: fs::read(&path).unwrap(), path, version })
    };
    (1..=latest).flat_map(of_version).collect()
}

/// Reads each fixture of `D` and writes it again. No value may be lost, and no byte of the attachment.
pub fn assert_opens<D: Document>() {
    for fixture in fixtures(D::KIND, D::VERSION) {
        let (path, scratch) = (fixture.path.display(), tempfile::tempdir().unwrap());
        let header = format!("proxyshift-{} {}\n", D::KIND, fixture.version);
        assert!(fixture.bytes.starts_with(header.as_bytes()), "{path} does not start with {header}");

        let state = StateDir::new(scratch.path());
        fixture.install(&state.path("old"));
        let read = state.read_with::<D>("old").unwrap_or_else(|error| panic!("{path}: {error}"));
        let (document, attachment) = read.unwrap();
        state.write_with("new", &document, &attachment).unwrap();

        let again = fs::read(state.path("new")).unwrap();
        let (old, new) = (contents(&fixture.bytes), contents(&again));
        fixture.assert_kept(&old.0, &new.0, D::VERSION);
        assert!(old.1 == new.1, "{path} lost part of its attachment");
    }
}

/// The same for an annotation of the Node, which `rewrite` reads and writes again.
pub fn assert_annotation_opens(kind: &str, schema: u32, rewrite: impl Fn(&str) -> Option<String>) {
    let without_schema = |text: &str, expected: u32| {
        let mut object: Value = serde_json::from_str(text).unwrap();
        assert_eq!(object.as_object_mut().unwrap().remove("schema"), Some(expected.into()), "{text}");
        object
    };
    for fixture in fixtures(kind, schema) {
        let text = str::from_utf8(&fixture.bytes).unwrap();
        let again = rewrite(text).unwrap_or_else(|| panic!("{} is refused", fixture.path.display()));
        fixture.assert_kept(&without_schema(text, fixture.version), &without_schema(&again, schema), schema);
    }
}

impl Fixture {
    /// Writes a copy that a state directory trusts, whoever owns the checkout and whatever the umask.
    pub fn install(&self, path: &Path) {
        fs::write(path, &self.bytes).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    }

    /// A document's line of JSON.
    pub fn json(&self) -> Value {
        contents(&self.bytes).0
    }

    fn assert_kept(&self, old: &Value, new: &Value, latest: u32) {
        let lost = lost(old, new, self.version < latest);
        assert!(lost.is_empty(), "{} lost {lost:#?}", self.path.display());
    }
}

/// The JSON and the attachment. This knows the format apart from the product, so that both cannot drift together.
fn contents(file: &[u8]) -> (Value, &[u8]) {
    let without_checksum = &file[..file.len() - "00000000\n".len()];
    let parts = Vec::from_iter(without_checksum.splitn(3, |&byte| byte == b'\n'));
    (serde_json::from_slice(parts[1]).unwrap(), parts[2])
}

/// The places in `old` whose values `new` lacks. Only an upgrade may move one.
fn lost(old: &Value, new: &Value, may_move: bool) -> Vec<String> {
    let key =
        |(place, value): &(String, String)| if may_move { value.clone() } else { format!("{place}={value}") };
    let kept: HashSet<_> = leaves(new, "").iter().map(key).collect();
    leaves(old, "").into_iter().filter(|leaf| !kept.contains(&key(leaf))).map(|(place, _)| place).collect()
}

fn leaves(value: &Value, place: &str) -> Vec<(String, String)> {
    let below = |step: &dyn std::fmt::Display, inner| leaves(inner, &format!("{place}/{step}"));
    match value {
        Value::Object(members) => members.iter().flat_map(|(name, inner)| below(name, inner)).collect(),
        Value::Array(items) => items.iter().enumerate().flat_map(|(at, inner)| below(&at, inner)).collect(),
        leaf => vec![(place.to_owned(), leaf.to_string())],
    }
}

fn entries(directory: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_may_be_added_and_moved_by_an_upgrade_but_never_dropped() {
        let old = json!({"a": 1, "b": [{"c": "x"}, "y"]});
        assert!(lost(&old, &json!({"a": 1, "b": [{"c": "x", "new": 0}, "y"]}), false).is_empty());
        let changed = json!({"renamed": 1, "b": [{"c": "x"}]});
        assert_eq!(lost(&old, &changed, false), ["/a", "/b/1"]);
        assert_eq!(lost(&old, &changed, true), ["/b/1"]);
    }

    #[test]
    #[should_panic(expected = "split/2 has no fixture")]
    fn a_version_needs_a_fixture() {
        fixtures("split", 2);
    }

    fn sources(path: &Path) -> String {
        if path.is_dir() {
            return entries(path).iter().map(|path| sources(path)).collect();
        }
        fs::read_to_string(path).unwrap_or_default()
    }

    #[test]
    fn every_document_is_in_its_crates_test() {
        let (root, mut documents) = (Path::new(ROOT), 0);
        // The state crate stores nothing of its own: its documents are samples.
        let crates = entries(&root.join("crates")).into_iter().filter(|path| !path.ends_with("state"));
        for package in crates.chain([root.join("agent")]) {
            let test = package.join("src/stored_tests.rs");
            let tested = sources(&test);
            for line in sources(&package.join("src")).lines() {
                let Some((_, name)) = line.split_once("Document for ") else { continue };
                let call = format!("assert_opens::<{}>()", name.trim_end_matches(" {"));
                assert!(tested.contains(&call), "{} lacks {call}", test.display());
                documents += 1;
            }
        }
        assert!(documents > 0);
    }
}
