//! The one reader of YAML and JSON files.

use serde_json::Value;

/// A large static pod has a few hundred. A map takes 600 bytes, however short its text.
const MOST_NODES: usize = 20_000;
/// With aliases written out.
const LARGEST_TEXT: usize = 2 << 20;

/// It quotes no line, since the file may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

/// Reads as Kubernetes' programs do: UTF-8 or UTF-16, only the first document, and the last of a repeated
/// key. `None` if there is no document.
pub fn first_document(mut bytes: &[u8]) -> Result<Option<Value>, SyntaxError> {
    let options = serde_saphyr::options! {
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { max_nodes: MOST_NODES, max_total_scalar_bytes: LARGEST_TEXT },
    };
    let first = serde_saphyr::read_with_options(&mut bytes, options).next();
    first.transpose().map_err(|error| SyntaxError(error.without_snippet().to_string()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "\u{feff}a:\n- b\n";
        let texts = [
            "a:  \r\n  - 'b'\r\n\r\n",
            "a:\r- b",
            "# note\n---\na: [b]\n---\na: [c]\n",
            "a: [c]\na: [b]",
            "\u{feff}{\r\n\t\"a\": [\"\\u0062\"]\r\n}",
        ];
        let utf16 =
            [u16::to_le_bytes, u16::to_be_bytes].map(|order| clean.encode_utf16().flat_map(order).collect());
        for bytes in texts.map(Vec::from).into_iter().chain(utf16) {
            assert_eq!(first_document(&bytes), Ok(Some(json!({"a": ["b"]}))), "{}", bytes.escape_ascii());
        }
        assert_eq!(first_document(b"# nothing\n"), Ok(None));
    }

    #[test]
    fn an_error_names_the_line_and_quotes_none() {
        let error = first_document(b"a:\n  token: secret\n b: c").unwrap_err().0;
        assert!(error.contains("line 3") && !error.contains("secret"), "{error}");
    }
}
