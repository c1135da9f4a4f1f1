//! The bytes of a set's keys and values.

use std::net::IpAddr;

use proxyshift_model::{Family, Protocol};

use crate::{
    netlink::{address_from, octets},
    ruleset::{Element, Field, Value},
};

/// The bytes of a key or a value, field by field.
#[derive(Clone, Debug, Default)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn address(mut self, address: IpAddr) -> Key {
        self.0.extend(octets(address));
        self
    }

    pub fn protocol(mut self, protocol: Protocol) -> Key {
        self.0.extend([protocol.number(), 0, 0, 0]);
        self
    }

    pub fn port(mut self, port: u16) -> Key {
        self.0.extend(port.to_be_bytes().into_iter().chain([0, 0]));
        self
    }

    pub fn number(mut self, number: u32) -> Key {
        self.0.extend(number.to_ne_bytes());
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0
    }

    /// The key of a set of ports alone, which is not padded.
    pub fn lone_port(port: u16) -> Key {
        Key(port.to_be_bytes().into())
    }

    pub fn to(self, value: Value) -> Element {
        Element { key: self.0, value, ..Element::default() }
    }
}

/// Takes the fields of a key from its front.
pub struct KeyReader<'a>(pub &'a [u8]);

impl KeyReader<'_> {
    pub fn address(&mut self, family: Family) -> Option<IpAddr> {
        address_from(self.0.split_off(..Field::Source.width(family))?)
    }

    pub fn protocol(&mut self) -> Option<Protocol> {
        Protocol::from_number(self.word()?[0])
    }

    pub fn port(&mut self) -> Option<u16> {
        self.word().map(|[high, low, ..]| u16::from_be_bytes([high, low]))
    }

    pub fn number(&mut self) -> Option<u32> {
        self.word().map(u32::from_ne_bytes)
    }

    fn word(&mut self) -> Option<[u8; 4]> {
        self.0.split_off(..4)?.try_into().ok()
    }
}
