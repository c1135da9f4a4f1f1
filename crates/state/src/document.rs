//! The file format: `proxyshift-KIND VERSION`, one line of JSON, an attachment, and a CRC-32 of all three.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::Error;

/// Something stored in the state directory.
///
/// A later release must open every earlier version: add fields with a default, or raise `VERSION`
/// and convert in `upgrade`.
pub trait Document: Serialize + DeserializeOwned {
    const KIND: &'static str;
    const VERSION: u32;

    /// Reads the JSON of an earlier version.
    fn upgrade(_version: u32, json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
    }
}

pub(crate) fn encode<D: Document>(out: &mut impl Write, document: &D, attachment: &[u8]) -> io::Result<()> {
    let mut summed = BufWriter::with_capacity(64 << 10, Summed(&mut *out, crc32fast::Hasher::new()));
    writeln!(summed, "proxyshift-{} {}", D::KIND, D::VERSION)?;
    serde_json::to_writer(&mut summed, document)?;
    summed.write_all(b"\n")?;
    summed.write_all(attachment)?;
    let Summed(out, checksum) = summed.into_inner().map_err(io::IntoInnerError::into_error)?;
    writeln!(out, "{:08x}", checksum.finalize())
}

/// Keeps the checksum of what goes through it, so that a large document is never whole in memory.
struct Summed<W>(W, crc32fast::Hasher);

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

const TRAILER: usize = "00000000\n".len();

pub(crate) fn decode<D: Document>(path: &Path, mut bytes: Vec<u8>) -> Result<(D, Vec<u8>), Error> {
    let damaged = |problem: &str| Error::Damaged { path: path.to_owned(), problem: problem.to_owned() };
    let (header, _) = split_line(&bytes).ok_or_else(|| damaged("it has no header"))?;
    let version = str::from_utf8(header)
        .ok()
        .and_then(|line| line.strip_prefix("proxyshift-")?.strip_prefix(D::KIND)?.trim().parse().ok())
        .ok_or_else(|| damaged(&format!("it is not a proxyshift {}", D::KIND)))?;
    if version > D::VERSION {
        return Err(Error::TooNew { path: path.to_owned(), found: version, known: D::VERSION });
    }

    let (content, trailer) = bytes.split_at(bytes.len().saturating_sub(TRAILER));
    if trailer != format!("{:08x}\n", crc32fast::hash(content)).as_bytes() {
        return Err(damaged("its checksum does not match"));
    }
    let (json, attachment) = split_line(content)
        .and_then(|(_, rest)| split_line(rest))
        .ok_or_else(|| damaged("it has no contents"))?;
    let document =
        if version == D::VERSION { serde_json::from_slice(json) } else { D::upgrade(version, json) }
            .map_err(|error| damaged(&error.to_string()))?;

    let (start, end) = (content.len() - attachment.len(), content.len());
    bytes.truncate(end);
    bytes.drain(..start);
    Ok((document, bytes))
}

fn split_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, serde::Deserialize)]
    pub struct Note(pub String);

    impl Document for Note {
        const KIND: &'static str = "note";
        const VERSION: u32 = 1;
    }

    fn sample() -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(&mut bytes, &Note("two\nlines".into()), b"\n\0\xff").unwrap();
        bytes
    }

    #[test]
    fn a_document_and_its_attachment_come_back() {
        assert!(sample().starts_with(b"proxyshift-note 1\n"));
        let decoded = decode(Path::new("f"), sample()).unwrap();
        assert_eq!(decoded, (Note("two\nlines".into()), b"\n\0\xff".to_vec()));
    }

    #[test]
    fn every_truncation_and_every_flipped_bit_is_noticed() {
        let whole = sample();
        for position in 0..whole.len() {
            assert!(decode::<Note>(Path::new("f"), whole[..position].to_vec()).is_err());
            for bit in 0..8 {
                let mut flipped = whole.clone();
                flipped[position] ^= 1 << bit;
                assert!(decode::<Note>(Path::new("f"), flipped).is_err());
            }
        }
    }

    #[test]
    fn a_newer_format_is_named_as_such() {
        let error = decode::<Note>(Path::new("f"), b"proxyshift-note 2\nanything".to_vec()).unwrap_err();
        assert!(matches!(error, Error::TooNew { found: 2, known: 1, .. }), "{error}");
    }
}
