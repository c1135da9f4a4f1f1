use std::{borrow::Cow, net::IpAddr};

use netlink_packet_core::{NLA_HEADER_SIZE, NlasIterator};

/// A borrowed run of netlink attributes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    /// Each attribute's kind, and all of its bytes, header included.
    pub fn whole(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).filter_map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            Some((kind, attribute.into_inner().get(..length)?))
        })
    }

    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        self.whole().filter_map(|(kind, bytes)| Some((kind, bytes.get(NLA_HEADER_SIZE..)?)))
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// The attributes inside `kind`; none if it is absent.
    pub fn nested(self, kind: u16) -> Attrs<'a> {
        Attrs(self.bytes(kind).unwrap_or_default())
    }

    /// The members of a list whose entries are each nested.
    pub fn entries(self) -> impl Iterator<Item = Attrs<'a>> {
        self.iter().map(|(_, value)| Attrs(value))
    }

    pub fn name(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(name_from)
    }

    fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.first_chunk().copied()
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_be_bytes)
    }

    pub fn be16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_be_bytes)
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        self.array(kind).map(u64::from_be_bytes)
    }

    pub fn ne16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_ne_bytes)
    }

    pub fn ne32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }
}

/// The bytes before the first NUL.
pub(crate) fn c_text(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Kernel names are bytes. Those that are not UTF-8 move to this private-use block, so that the
/// name can be sent back exactly: asking for a garbled one would return an empty chain.
const RAW_BYTES: u32 = 0x10_ff00;

pub(crate) fn name_from(bytes: &[u8]) -> String {
    let bytes = c_text(bytes);
    match str::from_utf8(bytes) {
        Ok(text) if text.is_ascii() || !text.chars().any(is_raw_byte) => text.to_owned(),
        _ => bytes
            .iter()
            .filter_map(|&byte| char::from_u32(u32::from(byte) + if byte.is_ascii() { 0 } else { RAW_BYTES }))
            .collect(),
    }
}

pub(crate) fn name_bytes(name: &str) -> Cow<'_, [u8]> {
    if !name.is_ascii() && name.chars().any(is_raw_byte) {
        Cow::Owned(name.chars().map(|c| c as u8).collect())
    } else {
        Cow::Borrowed(name.as_bytes())
    }
}

fn is_raw_byte(c: char) -> bool {
    u32::from(c) >= RAW_BYTES
}

/// An address from exactly 4 or 16 bytes.
pub(crate) fn address_from(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_goes_back_to_the_kernel_unchanged() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise = (0..2000).map(|_| (0..random.usize(..8)).map(|_| random.u8(1..)).collect());
        for bytes in noise.chain(["é", "\u{10ff41}", "KUBE-SERVICES"].map(|text| text.as_bytes().to_vec())) {
            let bytes: Vec<u8> = bytes;
            assert_eq!(*name_bytes(&name_from(&bytes)), *bytes);
        }
        assert_eq!(name_from("é\0junk".as_bytes()), "é");
    }

    #[test]
    fn a_short_or_overlong_attribute_is_absent() {
        let attribute =
            |length: u16| [&length.to_ne_bytes()[..], &1u16.to_ne_bytes(), &[0, 0, 0, 7]].concat();
        assert_eq!(Attrs(&attribute(8)).be32(1), Some(7));
        for length in [0, 3, 7, 9, u16::MAX] {
            assert_eq!(Attrs(&attribute(length)).be32(1), None);
        }
    }
}
