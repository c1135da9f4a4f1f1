use netlink_packet_core::{NLA_F_NESTED, NLM_F_REQUEST};

use super::{Attrs, name_bytes};

const HEADER: usize = 16;

/// Netlink requests, written one after another. Each one's sequence number is its position, from 1.
#[derive(Clone, Debug, Default)]
pub(crate) struct Messages {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Messages {
    pub fn begin(&mut self, kind: u16, flags: u16, header: &[u8]) -> &mut Self {
        self.starts.push(self.bytes.len());
        self.bytes.extend([0; 4]);
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend((flags | NLM_F_REQUEST).to_ne_bytes());
        self.bytes.extend((self.starts.len() as u32).to_ne_bytes());
        self.bytes.extend([0; 4]);
        self.raw(header)
    }

    /// Starts an nfnetlink request.
    pub fn netfilter(&mut self, subsystem: u8, command: u8, flags: u16, family: u8) -> &mut Self {
        self.begin(u16::from_be_bytes([subsystem, command]), flags, &[family, 0, 0, 0])
    }

    /// Appends bytes that are already encoded.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        if let Some(&start) = self.starts.last() {
            let length = (self.bytes.len() - start) as u32;
            self.bytes[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        }
        self
    }

    /// Copies the attributes whose kind `keep` accepts.
    pub fn copy(&mut self, attributes: Attrs<'_>, keep: impl Fn(u16) -> bool) -> &mut Self {
        for (_, whole) in attributes.whole().filter(|(kind, _)| keep(*kind)) {
            self.raw(whole);
        }
        self
    }

    pub fn put(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.bytes.extend(((value.len() + 4) as u16).to_ne_bytes());
        self.bytes.extend(kind.to_ne_bytes());
        self.raw(value)
    }

    pub fn name(&mut self, kind: u16, name: &str) -> &mut Self {
        let name = name_bytes(name);
        self.bytes.extend(((name.len() + 5) as u16).to_ne_bytes());
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend_from_slice(&name);
        self.raw(&[0])
    }

    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.put(kind, &value.to_be_bytes())
    }

    pub fn be64(&mut self, kind: u16, value: u64) -> &mut Self {
        self.put(kind, &value.to_be_bytes())
    }

    pub fn ne32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.put(kind, &value.to_ne_bytes())
    }

    /// An attribute's length has 16 bits: callers keep what `fill` writes under 64 KiB.
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.bytes.len();
        self.put(kind | NLA_F_NESTED, &[]);
        fill(self);
        // Zero is a length that the kernel rejects; a wrapped one it might misread.
        let length = u16::try_from(self.bytes.len() - start).unwrap_or(0);
        self.bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The encoded messages at these positions, from 0.
    pub fn span(&self, first: usize, count: usize) -> &[u8] {
        let offset = |index: usize| self.starts.get(index).copied().unwrap_or(self.bytes.len());
        &self.bytes[offset(first)..offset(first + count)]
    }

    /// The type and payload of the message at `index`.
    pub fn message(&self, index: usize) -> Option<(u16, &[u8])> {
        let (header, payload) = self.span(index, 1).split_first_chunk::<HEADER>()?;
        Some((u16::from_ne_bytes([header[4], header[5]]), payload))
    }

    /// Overwrites bytes in the payload of the first message.
    pub fn patch_first(&mut self, offset: usize, value: &[u8]) {
        if let Some(target) = self.bytes.get_mut(HEADER + offset..HEADER + offset + value.len()) {
            target.copy_from_slice(value);
        }
    }
}
