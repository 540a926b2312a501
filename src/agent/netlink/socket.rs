//! A blocking netlink socket. It sends requests in batches, because a round trip for each request would triple the
//! time that a node takes to join a large cluster.

use std::io;

use rtnetlink::{
    packet_core::{
        ErrorMessage, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
        NetlinkPayload, NlasIterator,
    },
    packet_route::RouteNetlinkMessage as Message,
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};

use crate::agent::error::HostError;

/// Small enough that the socket's buffer can hold an error for every request.
pub const MAX_BATCH: usize = 100;
/// The kernel never sends a longer datagram.
pub const MAX_DATAGRAM_BYTES: usize = 64 * 1024;
const MAX_DUMP_ATTEMPTS: usize = 10;
const HEADER_BYTES: usize = 16;
/// `NLMSGERR_ATTR_MSG`: the attribute in which the kernel explains an error.
const ERROR_TEXT_ATTRIBUTE: u16 = 1;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

/// The messages in a datagram. A message that cannot be decoded concerns a feature that the agent does not use.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkMessage<Message>> {
    let frames = std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let frame = datagram.get(..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(frame)
    });
    frames.filter_map(|frame| {
        let message = NetlinkMessage::deserialize(frame);
        message.inspect_err(|error| tracing::debug!(%error, "ignoring a netlink message")).ok()
    })
}

/// Includes the kernel's own explanation, if there is one.
fn to_io_error(message: &ErrorMessage) -> io::Error {
    let error = message.to_io();
    let attributes = NlasIterator::new(message.header.get(HEADER_BYTES..).unwrap_or_default());
    match attributes.map_while(Result::ok).find(|attribute| attribute.kind() == ERROR_TEXT_ATTRIBUTE) {
        Some(text) => {
            let text = String::from_utf8_lossy(text.value());
            io::Error::new(error.kind(), format!("{error}: {}", text.trim_end_matches('\0')))
        }
        None => error,
    }
}

impl Netlink {
    pub fn open() -> Result<Self, HostError> {
        let open = || {
            let socket = Socket::new(NETLINK_ROUTE)?;
            socket.connect(&SocketAddr::new(0, 0))?;
            socket.set_cap_ack(true)?;
            socket.set_ext_ack(true)?;
            Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(MAX_DATAGRAM_BYTES) })
        };
        open().map_err(|error| HostError::kernel("open a netlink socket", &error))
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

    /// Sends up to [`MAX_BATCH`] requests, each with its flags. Returns the position and error of each refused one.
    pub fn batch(&mut self, requests: Vec<(Message, u16)>) -> io::Result<Vec<(usize, io::Error)>> {
        let Some(last) = requests.len().checked_sub(1) else { return Ok(Vec::new()) };
        let first = self.sequence.wrapping_add(1);
        self.buffer.clear();
        for (position, (message, flags)) in requests.into_iter().enumerate() {
            // The kernel always reports errors, and in order. So only the last request needs an acknowledgement.
            self.append(message, if position == last { flags | NLM_F_ACK } else { flags });
        }
        self.socket.send(&self.buffer, 0)?;
        let mut refused = Vec::new();
        loop {
            for reply in self.receive()? {
                let position = reply.header.sequence_number.wrapping_sub(first) as usize;
                let NetlinkPayload::Error(ack) = reply.payload else { continue };
                if position <= last && ack.code.is_some() {
                    refused.push((position, to_io_error(&ack)));
                }
                if position == last {
                    return Ok(refused);
                }
            }
        }
    }

    pub fn request(&mut self, message: Message, flags: u16) -> io::Result<()> {
        self.batch(vec![(message, flags)])?.pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Reads a whole table, and keeps the rows for which `parse` returns a value.
    pub fn dump<T>(&mut self, request: &Message, parse: impl Fn(Message) -> Option<T>) -> io::Result<Vec<T>> {
        for _ in 0..MAX_DUMP_ATTEMPTS {
            if let Some(rows) = self.dump_once(request.clone(), &parse)? {
                return Ok(rows);
            }
        }
        Err(io::Error::other("the table keeps changing"))
    }

    /// `None` if the table changed during the dump, so that rows may be missing.
    fn dump_once<T>(&mut self, request: Message, parse: impl Fn(Message) -> Option<T>) -> io::Result<Option<Vec<T>>> {
        self.buffer.clear();
        self.append(request, NLM_F_DUMP);
        self.socket.send(&self.buffer, 0)?;
        let (sequence, mut rows, mut is_complete) = (self.sequence, Vec::new(), true);
        loop {
            for reply in self.receive()?.filter(|reply| reply.header.sequence_number == sequence) {
                is_complete &= reply.header.flags & NLM_F_DUMP_INTR == 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(row) => rows.extend(parse(row)),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(done.code.saturating_neg()));
                    }
                    NetlinkPayload::Done(_) => return Ok(is_complete.then_some(rows)),
                    NetlinkPayload::Error(ack) => return Err(to_io_error(&ack)),
                    _ => {}
                }
            }
        }
    }
}
