//! A netfilter queue, in which packets wait until they are let go. Those still in it when it closes are dropped.

use crate::{
    Error,
    netlink::{Messages, Socket, body},
};

const SUBSYSTEM: u16 = 3;
const CONFIGURE: u16 = 2;
const VERDICTS: u16 = 3;
const PACKET_HEADER: u16 = 1;
/// Far from the low numbers that other programs choose.
const NUMBERS: std::ops::Range<u16> = 61_552..61_560;
const MOST_PACKETS: u32 = 50_000;

pub struct Queue {
    pub number: u16,
    socket: Socket,
}

impl Queue {
    pub fn open() -> Result<Queue, Error> {
        let first = Queue::bind(NUMBERS.start);
        NUMBERS.skip(1).fold(first, |bound, number| bound.or_else(|_| Queue::bind(number)))
    }

    fn bind(number: u16) -> Result<Queue, Error> {
        const BIND: [u8; 4] = [1, 0, 0, 0];
        const COPY_NO_PAYLOAD: [u8; 5] = [0, 0, 0, 0, 1];
        const UNSEGMENTED: u32 = 1 << 2;
        let mut queue = Queue { number, socket: Socket::netfilter()?.for_events() };
        let mut request = queue.request(CONFIGURE);
        request
            .put(1, &BIND)
            .put(2, &COPY_NO_PAYLOAD)
            .be32(3, MOST_PACKETS)
            .be32(4, UNSEGMENTED)
            .be32(5, UNSEGMENTED);
        queue.socket.execute_all("open a packet queue", &request, &[]).map(|()| queue)
    }

    /// Lets every waiting packet go on, in order.
    pub fn release(&mut self) -> Result<(), Error> {
        const ACCEPT: u32 = 1;
        let mut last = None;
        self.socket.events("read a packet queue", |payload| {
            last = body(payload).bytes(PACKET_HEADER).and_then(<[u8]>::first_chunk::<4>).copied().or(last);
        })?;
        let Some(id) = last else { return Ok(()) };
        let mut request = self.request(VERDICTS);
        self.socket
            .send("let queued packets go", request.put(2, &[ACCEPT.to_be_bytes(), id].concat()).bytes())
    }

    fn request(&self, command: u16) -> Messages {
        let (mut request, [high, low]) = (Messages::default(), self.number.to_be_bytes());
        request.begin(SUBSYSTEM << 8 | command, 0, &[0, 0, high, low]);
        request
    }
}
