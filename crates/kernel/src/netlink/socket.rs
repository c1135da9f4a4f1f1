use std::io;

use netlink_packet_core::{NLM_F_DUMP_INTR, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_NETFILTER, NETLINK_ROUTE};
use nix::{
    errno::Errno,
    sys::{
        socket::{setsockopt, sockopt},
        time::TimeVal,
    },
};

use super::Messages;
use crate::Error;

/// The kernel fills at most 32 KiB a read, and restarts its walk for each: smaller reads cost far more.
const READ_SIZE: usize = 64 << 10;
/// The kernel allocates and clears a whole read for each dump. This much fits its slab of 8 KiB,
/// and is what a kernel with large pages sends at the least.
const SHORT_READ_SIZE: usize = 8192 - 320;
/// The kernel charges 8 KiB an event.
const EVENTS_BUFFER: usize = 16 << 20;
/// So many errors fit in the default receive buffer.
const REQUESTS_PER_SEND: usize = 128;

pub(crate) struct Socket {
    inner: netlink_sys::Socket,
    buffer: Vec<u8>,
}

/// A request that the kernel refused: its position, from 0, and the error number.
pub(crate) type Refusal = (usize, i32);

impl Socket {
    pub fn netfilter() -> Result<Socket, Error> {
        Socket::open(NETLINK_NETFILTER)
    }

    /// For thousands of dumps of a few messages each.
    pub fn for_short_dumps(self) -> Socket {
        Socket { buffer: Vec::with_capacity(SHORT_READ_SIZE), ..self }
    }

    pub fn route() -> Result<Socket, Error> {
        Socket::open(NETLINK_ROUTE)
    }

    pub fn generic() -> Result<Socket, Error> {
        Socket::open(NETLINK_GENERIC)
    }

    fn open(protocol: isize) -> Result<Socket, Error> {
        let open = || -> io::Result<Socket> {
            let inner = netlink_sys::Socket::new(protocol)?;
            inner.set_cap_ack(true)?;
            setsockopt(&inner, sockopt::ReceiveTimeout, &TimeVal::new(60, 0))?;
            Ok(Socket { inner, buffer: Vec::with_capacity(READ_SIZE) })
        };
        open().map_err(|cause| Error::io("open a netlink socket", &cause))
    }

    /// Has the kernel apply the header of a route dump as a filter.
    pub fn filter_dumps(&mut self) -> Result<(), Error> {
        self.inner.set_netlink_get_strict_chk(true).map_err(|cause| Error::io("filter netlink dumps", &cause))
    }

    /// Has the kernel send it the events of a group.
    pub fn subscribed(self, group: u32) -> Result<Socket, Error> {
        let mut socket = self.for_events();
        let joined = socket.inner.bind_auto().and_then(|_| socket.inner.add_membership(group));
        joined.map(|()| socket).map_err(|cause| Error::io("listen to the kernel's events", &cause))
    }

    pub fn for_events(self) -> Socket {
        let _ = setsockopt(&self.inner, sockopt::RcvBufForce, &EVENTS_BUFFER);
        self
    }

    /// Gives `each` the payload of every event that is waiting. Those that did not fit are lost.
    pub fn events(&mut self, action: &str, mut each: impl FnMut(&[u8])) -> Result<(), Error> {
        loop {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(()) => {
                    let events =
                        split(&self.buffer).flatten().filter(|one| one.message_type() != NLMSG_ERROR);
                    events.for_each(|message| each(message.payload()))
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(cause) if cause.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(cause) => return Err(Error::io(action, &cause)),
            }
        }
    }

    /// Sends a dump request and gives `each` every reply's payload.
    /// Returns false if the kernel's state changed during the dump.
    pub fn dump(
        &mut self,
        action: &str,
        request: &Messages,
        mut each: impl FnMut(&[u8]),
    ) -> Result<bool, Error> {
        self.send(action, request.bytes())?;
        let (mut consistent, mut end) = (true, None);
        while end.is_none() {
            self.receive(0).map_err(|cause| Error::io(action, &cause))?;
            for message in split(&self.buffer) {
                let message = message?;
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                match message.message_type() {
                    NLMSG_DONE | NLMSG_ERROR => end = Some(error_number(message.payload())),
                    _ => each(message.payload()),
                }
            }
        }
        match end {
            Some(number @ 1..) => Err(refused(action, number)),
            _ => Ok(consistent),
        }
    }

    /// Sends a request that has exactly one reply, and returns that reply's payload.
    pub fn get(&mut self, action: &str, request: &Messages) -> Result<&[u8], Error> {
        self.send(action, request.bytes())?;
        self.receive(0).map_err(|cause| Error::io(action, &cause))?;
        let message = split(&self.buffer).next().ok_or(Error::Malformed("an empty netlink reply"))??;
        match message.message_type() {
            NLMSG_ERROR => Err(refused(action, error_number(message.payload()))),
            _ => Ok(message.payload()),
        }
    }

    /// Runs independent requests. One that is refused stops no other.
    pub fn execute_each(&mut self, action: &str, requests: &Messages) -> Result<Vec<Refusal>, Error> {
        let mut refusals = Vec::new();
        for first in (0..requests.len()).step_by(REQUESTS_PER_SEND) {
            refusals.extend(self.execute(action, requests.span(first, REQUESTS_PER_SEND))?);
        }
        Ok(refusals)
    }

    /// Like [`Socket::execute_each`], but any refusal other than those `harmless` is an error.
    pub fn execute_all(
        &mut self,
        action: &str,
        requests: &Messages,
        harmless: &[Errno],
    ) -> Result<(), Error> {
        let refusals = self.execute_each(action, requests)?;
        match refusals.iter().find(|(_, number)| !harmless.contains(&Errno::from_raw(*number))) {
            Some(&(_, number)) => Err(refused(action, number)),
            None => Ok(()),
        }
    }

    /// Sends requests in one write. The kernel handles them inside that call and, as no
    /// acknowledgement is asked for, answers only those that it refuses.
    pub fn execute(&mut self, action: &str, requests: &[u8]) -> Result<Vec<Refusal>, Error> {
        proxyshift_crash_points::before(action);
        self.send(action, requests)?;
        let (mut refusals, mut overflowed) = (Vec::new(), false);
        loop {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(()) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) if cause.raw_os_error() == Some(libc::ENOBUFS) => overflowed = true,
                Err(cause) => return Err(Error::io(action, &cause)),
            }
            for message in split(&self.buffer) {
                let message = message?;
                if let (NLMSG_ERROR, number @ 1..) = (message.message_type(), error_number(message.payload()))
                {
                    refusals.push(((message.sequence_number() as usize).saturating_sub(1), number));
                }
            }
        }
        if overflowed && refusals.is_empty() { Err(refused(action, libc::ENOBUFS)) } else { Ok(refusals) }
    }

    pub fn send(&mut self, action: &str, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > READ_SIZE {
            // In a user namespace this is refused; the write below then says whether that matters.
            let _ = setsockopt(&self.inner, sockopt::SndBufForce, &(bytes.len() + READ_SIZE));
        }
        self.inner.send(bytes, 0).map(drop).map_err(|cause| Error::io(action, &cause))
    }

    fn receive(&mut self, flags: i32) -> io::Result<()> {
        loop {
            self.buffer.clear();
            match self.inner.recv(&mut self.buffer, flags | libc::MSG_TRUNC) {
                Ok(length) if length > self.buffer.len() => return Err(Errno::EMSGSIZE.into()),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                other => return other.map(drop),
            }
        }
    }
}

fn split(mut bytes: &[u8]) -> impl Iterator<Item = Result<NetlinkBuffer<&[u8]>, Error>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let message = NetlinkBuffer::new_checked(bytes).map_err(|_| Error::Malformed("a netlink reply"));
        let length = message.as_ref().map_or(bytes.len(), |message| message.length() as usize);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

fn error_number(payload: &[u8]) -> i32 {
    payload.first_chunk().map_or(0, |bytes| i32::from_ne_bytes(*bytes).saturating_neg())
}

fn refused(action: &str, number: i32) -> Error {
    match Errno::from_raw(number) {
        // ipset has error numbers of its own.
        errno @ Errno::UnknownErrno => Error::Kernel { action: format!("{action} (error {number})"), errno },
        errno => Error::Kernel { action: action.to_owned(), errno },
    }
}
