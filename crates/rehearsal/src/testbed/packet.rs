//! The first three packets of a connection, each marked so that it is known again after any translation.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, IpSlice, PacketBuilder, TcpHeaderSlice};
use proxyshift_model::Protocol;

const HOPS: u8 = 64;
const WINDOW: u16 = u16::MAX;
pub const ICMP: u8 = 1;
pub const ICMPV6: u8 = 58;
/// SCTP's chunk types.
const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const ABORT: u8 = 6;
const COOKIE_ECHO: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Opening,
    /// With the server's sequence number.
    Answer(u32),
    /// The client's next packet. Firewalls tell it from the first.
    Sequel(u32),
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub turn: Turn,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Packet {
    /// `None` if its two ends are of different families.
    pub fn write(&self, protocol: Protocol, mark: u32) -> Option<Vec<u8>> {
        let ip = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOPS),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
            _ => return None,
        };
        let (from, to, next) = (self.source.port(), self.destination.port(), mark.wrapping_add(1));
        let mut bytes = Vec::new();
        let written = match protocol {
            Protocol::Tcp => match self.turn {
                Turn::Opening => ip.tcp(from, to, mark, WINDOW).syn(),
                Turn::Answer(own) => ip.tcp(from, to, own, WINDOW).syn().ack(next),
                Turn::Sequel(theirs) => ip.tcp(from, to, next, WINDOW).ack(theirs.wrapping_add(1)),
                Turn::Refusal => ip.tcp(from, to, next, WINDOW).rst(),
            }
            .write(&mut bytes, &[]),
            Protocol::Udp => {
                ip.udp(from, to).write(&mut bytes, &[&mark.to_be_bytes()[..], &[self.chunk()]].concat())
            }
            Protocol::Sctp => ip.write(&mut bytes, IpNumber::SCTP, &self.sctp(mark)),
        };
        written.ok().map(|()| bytes)
    }

    /// Datagrams say their turn in SCTP's words.
    fn chunk(&self) -> u8 {
        match self.turn {
            Turn::Opening => INIT,
            Turn::Answer(_) => INIT_ACK,
            Turn::Sequel(_) => COOKIE_ECHO,
            Turn::Refusal => ABORT,
        }
    }

    /// Both ends take the mark for their tag.
    fn sctp(&self, mark: u32) -> Vec<u8> {
        let tag = if self.turn == Turn::Opening { 0 } else { mark };
        let ports = u32::from(self.source.port()) << 16 | u32::from(self.destination.port());
        let (head, one_stream_each_way) = (u32::from(self.chunk()) << 24 | 20, 1 << 16 | 1);
        let mut bytes =
            [ports, tag, 0, head, mark, WINDOW.into(), one_stream_each_way, 1].map(u32::to_be_bytes);
        bytes[2] = crc32c::crc32c(bytes.as_flattened()).to_le_bytes();
        bytes.concat()
    }

    /// `None` for any packet that is not of the connection with this mark.
    pub fn read(bytes: &[u8], mark: u32) -> Option<Packet> {
        let ip = IpSlice::from_slice(bytes).ok()?;
        let payload = ip.payload();
        Packet::read_payload(
            payload.ip_number.0,
            (ip.source_addr(), ip.destination_addr()),
            payload.payload,
            mark,
        )
    }

    pub fn read_payload(
        protocol: u8,
        (from, to): (IpAddr, IpAddr),
        bytes: &[u8],
        mark: u32,
    ) -> Option<Packet> {
        let word = |offset: usize| Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?));
        let turn_of = |chunk: u8| match chunk {
            INIT => Some(Turn::Opening),
            INIT_ACK => Some(Turn::Answer(0)),
            COOKIE_ECHO => Some(Turn::Sequel(0)),
            ABORT => Some(Turn::Refusal),
            _ => None,
        };
        let turn = match (Protocol::from_number(protocol), protocol, bytes) {
            (Some(Protocol::Tcp), ..) => tcp_turn(&TcpHeaderSlice::from_slice(bytes).ok()?, mark)?,
            (Some(Protocol::Udp), ..) if word(8)? == mark => turn_of(*bytes.get(12)?)?,
            (Some(Protocol::Sctp), ..) if word(4)? == mark || word(16)? == mark => turn_of(*bytes.get(12)?)?,
            // "No route" is left out: the kernel sends only some of those.
            (_, ICMP, [3, 1..=255, ..]) | (_, ICMPV6, [1, 1..=255, ..]) => Turn::Refusal,
            _ => return None,
        };
        let ports = word(0)?;
        Some(Packet {
            turn,
            source: (from, (ports >> 16) as u16).into(),
            destination: (to, ports as u16).into(),
        })
    }
}

fn tcp_turn(header: &TcpHeaderSlice<'_>, mark: u32) -> Option<Turn> {
    let (next, own, theirs) =
        (mark.wrapping_add(1), header.sequence_number(), header.acknowledgment_number());
    match (header.syn(), header.ack(), header.rst()) {
        (true, false, _) if own == mark => Some(Turn::Opening),
        (true, true, _) if theirs == next => Some(Turn::Answer(own)),
        (false, true, true) if theirs == next => Some(Turn::Refusal),
        (false, true, false) if own == next => Some(Turn::Sequel(theirs.wrapping_sub(1))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_turn_is_known_again_by_its_own_mark_only() {
        for (source, destination) in
            [("10.0.0.1:40000", "10.96.0.1:80"), ("[fd00::1]:40000", "[fd00:96::1]:80")]
        {
            for protocol in Protocol::ALL {
                for turn in [Turn::Opening, Turn::Answer(0), Turn::Sequel(0)] {
                    let packet = Packet {
                        turn,
                        source: source.parse().unwrap(),
                        destination: destination.parse().unwrap(),
                    };
                    let bytes = packet.write(protocol, 64).unwrap();
                    assert_eq!(Packet::read(&bytes, 64), Some(packet));
                    assert_eq!(Packet::read(&bytes, 128), None);
                    assert!((0..bytes.len()).all(|length| Packet::read(&bytes[..length], 64).is_none()));
                }
            }
        }
    }
}
