//! A blocking netlink socket. It sends requests in batches, as one round trip for each would triple the time to join.

use std::io;

use rtnetlink::{
    packet_core::{
        ErrorMessage, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
        NetlinkPayload, NlasIterator,
    },
    packet_route::RouteNetlinkMessage as Message,
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};

use crate::agent::fault::Fault;

/// So few that a refusal of each fits into the socket's buffer.
pub const BATCH: usize = 100;
/// The kernel makes no longer datagram.
pub const DATAGRAM_BYTES: usize = 64 * 1024;
const DUMP_ATTEMPTS: usize = 10;
const HEADER_BYTES: usize = 16;
const EXPLANATION: u16 = 1;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

/// The messages in a datagram. One that cannot be decoded is about something that the agent does not use.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkMessage<Message>> {
    let frames = std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let frame = datagram.get(..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(frame)
    });
    frames.filter_map(|frame| {
        NetlinkMessage::deserialize(frame).inspect_err(|error| tracing::debug!("ignoring netlink: {error}")).ok()
    })
}

/// With the kernel's own explanation, if it gives one.
fn refusal(message: &ErrorMessage) -> io::Error {
    let error = message.to_io();
    let attributes = NlasIterator::new(message.header.get(HEADER_BYTES..).unwrap_or_default());
    match attributes.map_while(Result::ok).find(|attribute| attribute.kind() == EXPLANATION) {
        Some(text) => {
            let text = String::from_utf8_lossy(text.value());
            io::Error::new(error.kind(), format!("{error}: {}", text.trim_end_matches('\0')))
        }
        None => error,
    }
}

impl Netlink {
    pub fn open() -> Result<Self, Fault> {
        let open = || {
            let socket = Socket::new(NETLINK_ROUTE)?;
            socket.connect(&SocketAddr::new(0, 0))?;
            socket.set_cap_ack(true)?;
            socket.set_ext_ack(true)?;
            Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(DATAGRAM_BYTES) })
        };
        open().map_err(|error| Fault::kernel("open a netlink socket", &error))
    }

    fn append(&mut self, message: Message, flags: u16) {
        let mut message = NetlinkMessage::from(message);
        self.sequence = self.sequence.wrapping_add(1);
        message.header.sequence_number = self.sequence;
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = self.buffer.len();
        self.buffer.resize(start + message.buffer_len().next_multiple_of(4), 0);
        message.serialize(&mut self.buffer[start..]);
    }

    fn receive(&mut self) -> io::Result<impl Iterator<Item = NetlinkMessage<Message>>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, 0) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(messages(&self.buffer))
    }

    /// Sends up to [`BATCH`] requests, each with its flags. Returns the places of those that the kernel refused.
    pub fn batch(&mut self, requests: Vec<(Message, u16)>) -> io::Result<Vec<(usize, io::Error)>> {
        let Some(last) = requests.len().checked_sub(1) else { return Ok(Vec::new()) };
        let first = self.sequence.wrapping_add(1);
        self.buffer.clear();
        for (place, (message, flags)) in requests.into_iter().enumerate() {
            // Refusals come unasked and in order, so an answer to the last request closes the batch.
            self.append(message, if place == last { flags | NLM_F_ACK } else { flags });
        }
        self.socket.send(&self.buffer, 0)?;
        let mut refused = Vec::new();
        loop {
            for answer in self.receive()? {
                let place = answer.header.sequence_number.wrapping_sub(first) as usize;
                let NetlinkPayload::Error(outcome) = answer.payload else { continue };
                if place <= last && outcome.code.is_some() {
                    refused.push((place, refusal(&outcome)));
                }
                if place == last {
                    return Ok(refused);
                }
            }
        }
    }

    pub fn request(&mut self, message: Message, flags: u16) -> io::Result<()> {
        self.batch(vec![(message, flags)])?.pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Reads a whole table, and keeps what `read` makes of each row.
    pub fn dump<T>(&mut self, request: &Message, read: impl Fn(Message) -> Option<T>) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            if let Some(rows) = self.dump_once(request.clone(), &read)? {
                return Ok(rows);
            }
        }
        Err(io::Error::other("the table keeps changing"))
    }

    /// `None` if the table changed meanwhile, so that rows may be missing.
    fn dump_once<T>(&mut self, request: Message, read: impl Fn(Message) -> Option<T>) -> io::Result<Option<Vec<T>>> {
        self.buffer.clear();
        self.append(request, NLM_F_DUMP);
        self.socket.send(&self.buffer, 0)?;
        let (sequence, mut rows, mut is_whole) = (self.sequence, Vec::new(), true);
        loop {
            for answer in self.receive()?.filter(|answer| answer.header.sequence_number == sequence) {
                is_whole &= answer.header.flags & NLM_F_DUMP_INTR == 0;
                match answer.payload {
                    NetlinkPayload::InnerMessage(row) => rows.extend(read(row)),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(done.code.saturating_neg()));
                    }
                    NetlinkPayload::Done(_) => return Ok(is_whole.then_some(rows)),
                    NetlinkPayload::Error(outcome) => return Err(refusal(&outcome)),
                    _ => {}
                }
            }
        }
    }
}
