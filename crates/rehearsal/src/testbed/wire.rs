//! Plays both ends of a connection through a twin.
//!
//! The kernel forwards a packet within the write that brings it, so what comes of it is there at once.
//! Raw sockets play the host's own clients, and see what reaches its servers.

use std::{
    io::{IoSliceMut, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    socket::{ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, setsockopt, sockopt},
};
use proxyshift_kernel::twin::{Device, Inside};
use proxyshift_model::{Family, Protocol};
use socket2::{Domain, Socket, Type};

use super::packet::{ICMP, ICMPV6, Packet, Turn};
use crate::{Error, Fate, Flow, Target, error::failed_to};

const WHOLE_PACKETS: u8 = 255;
/// Linux's own range for clients.
const PORTS: std::ops::Range<u32> = 32768..61000;

static CONNECTIONS: AtomicU32 = AtomicU32::new(1);

pub struct Wire<'a> {
    devices: &'a [Device],
    sockets: Vec<(Family, u8, Socket)>,
    ready: Epoll,
    /// How long to wait for a packet that the host sent to itself, which a busy kernel delivers late.
    pub patience: Duration,
}

/// A packet, and the device that it left by. `None` is the host.
type Sighting = (Packet, Option<usize>);

impl<'a> Wire<'a> {
    pub fn open(twin: &Inside<'a>) -> Result<Wire<'a>, Error> {
        let open = || -> std::io::Result<Wire<'a>> {
            let (ready, mut sockets) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Vec::new());
            for (family, domain, icmp) in
                [(Family::V4, Domain::IPV4, ICMP), (Family::V6, Domain::IPV6, ICMPV6)]
            {
                for protocol in Protocol::ALL.map(Protocol::number).into_iter().chain([icmp, WHOLE_PACKETS]) {
                    let socket = match Socket::new(
                        domain,
                        Type::RAW.nonblocking(),
                        Some(i32::from(protocol).into()),
                    ) {
                        Err(error) if error.raw_os_error() == Some(nix::libc::EAFNOSUPPORT) => break,
                        socket => socket?,
                    };
                    if family == Family::V6 {
                        setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
                    }
                    ready.add(
                        &socket,
                        EpollEvent::new(EpollFlags::EPOLLIN, (twin.devices.len() + sockets.len()) as u64),
                    )?;
                    sockets.push((family, protocol, socket));
                }
            }
            for (index, device) in (0..).zip(twin.devices) {
                ready.add(&device.file, EpollEvent::new(EpollFlags::EPOLLIN, index))?;
            }
            Ok(Wire { devices: twin.devices, sockets, ready, patience: Duration::ZERO })
        };
        open().map_err(failed_to("open the twin's sockets"))
    }

    /// Makes one new connection.
    pub fn connect(&mut self, flow: &Flow) -> Fate {
        self.exchange(flow).unwrap_or(Fate::Dropped)
    }

    fn exchange(&mut self, flow: &Flow) -> Option<Fate> {
        let number = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        let (mark, port) = (number.wrapping_mul(16) | 8, (PORTS.start + number % PORTS.len() as u32) as u16);
        let home = match &flow.client.link {
            Some(link) => Some(self.devices.iter().position(|device| device.name == *link)?),
            None => None,
        };
        let source = SocketAddr::new(flow.client.address.or_else(|| host_source(flow.destination))?, port);
        let opening = Packet { turn: Turn::Opening, source, destination: flow.destination };
        let mut send = |place, packet| self.send(place, flow.protocol, packet, mark);
        let find = |seen: &[Sighting], wanted: fn(Turn) -> bool| {
            seen.iter().copied().find(|(one, _)| wanted(one.turn))
        };

        let mut seen = send(home, opening);
        if find(&seen, |turn| turn == Turn::Refusal).is_some() {
            return Some(Fate::Rejected);
        }
        let (arrived, there) = find(&seen, |turn| turn == Turn::Opening)?;
        let is_translated = arrived.destination != flow.destination;
        match (there, flow.protocol) {
            (Some(_), _) if !is_translated && flow.target != Target::Other => {
                return Some(Fate::Untranslated);
            }
            // The twin has no SCTP listeners, so only a backend is taken to have one.
            (None, Protocol::Sctp) if !is_translated => return Some(Fate::Rejected),
            // A real listener has answered.
            (None, Protocol::Tcp) => {}
            _ => {
                seen = send(
                    there,
                    Packet {
                        turn: Turn::Answer(1),
                        source: arrived.destination,
                        destination: arrived.source,
                    },
                )
            }
        }
        let (answer, _) = find(&seen, |turn| matches!(turn, Turn::Answer(_)))?;
        let is_for_the_client = (answer.source, answer.destination) == (flow.destination, source);
        let (true, Turn::Answer(sequence)) = (is_for_the_client, answer.turn) else { return None };
        // The host's own stack knows nothing of its client's connection, and has reset it by now.
        if home.is_some() {
            let seen = send(home, Packet { turn: Turn::Sequel(sequence), ..opening });
            if there.is_none() && flow.protocol == Protocol::Tcp {
                send(home, Packet { turn: Turn::Refusal, ..opening });
            }
            find(&seen, |turn| matches!(turn, Turn::Sequel(_)))?;
        }
        let link = there.map(|index| self.devices[index].name.clone());
        Some(Fate::Answered { backend: arrived.destination, source: arrived.source.ip(), link })
    }

    fn send(&mut self, from: Option<usize>, protocol: Protocol, packet: Packet, mark: u32) -> Vec<Sighting> {
        let (Some(bytes), to) = (packet.write(protocol, mark), packet.destination.ip()) else {
            return Vec::new();
        };
        // A write that fails is a packet that is dropped.
        let may_be_late = match from {
            Some(index) => {
                let _ = (&self.devices[index].file).write(&bytes);
                false
            }
            None => {
                let socket = self
                    .sockets
                    .iter()
                    .find(|(family, kind, _)| (*family, *kind) == (Family::of(to), WHOLE_PACKETS));
                socket.is_some_and(|(.., socket)| {
                    socket.send_to(&bytes, &SocketAddr::new(to, 0).into()).is_ok()
                })
            }
        };
        let (mut seen, deadline) = (Vec::new(), Instant::now() + self.patience);
        loop {
            let awaits_listener = |(one, place): &Sighting| {
                protocol == Protocol::Tcp && one.turn == Turn::Opening && place.is_none()
            };
            let waits = may_be_late && seen.iter().all(awaits_listener);
            let mut events = [EpollEvent::empty(); 8];
            let count =
                self.ready.wait(&mut events, u8::from(waits && !self.patience.is_zero())).unwrap_or(0);
            seen.extend(events[..count].iter().filter_map(|event| self.receive(event.data() as usize, mark)));
            if count == 0 && (!waits || Instant::now() >= deadline) {
                // This flow's packets really vanish, so its next ones are not waited for.
                self.patience *= u32::from(!waits);
                return seen;
            }
        }
    }

    fn receive(&self, index: usize, mark: u32) -> Option<Sighting> {
        let mut buffer = [0; 1500];
        let Some((family, protocol, socket)) =
            index.checked_sub(self.devices.len()).and_then(|at| self.sockets.get(at))
        else {
            let length = (&self.devices.get(index)?.file).read(&mut buffer).ok()?;
            return Some((Packet::read(&buffer[..length], mark)?, Some(index)));
        };
        if *family == Family::V4 {
            let length = (&*socket).read(&mut buffer).ok()?;
            return Some((Packet::read(&buffer[..length], mark)?, None));
        }
        // IPv6 keeps its header back.
        let (mut parts, mut control) =
            ([IoSliceMut::new(&mut buffer)], nix::cmsg_space!(nix::libc::in6_pktinfo));
        let message =
            recvmsg::<SockaddrIn6>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())
                .ok()?;
        let ControlMessageOwned::Ipv6PacketInfo(info) = message.cmsgs().ok()?.next()? else { return None };
        let (ends, length) = ((message.address?.ip().into(), info.ipi6_addr.s6_addr.into()), message.bytes);
        Some((Packet::read_payload(*protocol, ends, &buffer[..length], mark)?, None))
    }
}

/// The address that the kernel gives a socket for this destination.
fn host_source(destination: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(destination).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}
