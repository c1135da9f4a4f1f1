use serde::{Deserialize, Serialize};

use crate::Error;

/// Kernel objects, kept as the netlink messages that describe them.
///
/// This is a stored format. Each record is a kind (one byte), a length (four, little-endian) and
/// the message's payload.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Archive {
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Table = 1,
    Chain = 2,
    Object = 3,
    Set = 4,
    Elements = 5,
    Rule = 6,
    PlacedRule = 7,
    IpSet = 8,
}

impl Archive {
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Archive, Error> {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            (_, _, rest) = split(rest).ok_or(Error::Malformed("an archive of kernel objects"))?;
        }
        Ok(Archive { bytes })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn push(&mut self, record: Record, payload: &[u8]) {
        self.bytes.push(record as u8);
        self.bytes.extend((payload.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(payload);
    }

    pub(crate) fn records(&self, record: Record) -> impl Iterator<Item = &[u8]> {
        std::iter::successors(split(&self.bytes), |(_, _, rest)| split(rest))
            .filter_map(move |(kind, payload, _)| (kind == record as u8).then_some(payload))
    }
}

fn split(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (&kind, rest) = bytes.split_first()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((kind, payload, rest))
}
