//! The least that a DNS server built on hickory's codec must do. It shows what Moorline's own codec is worth.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
};

use hickory_proto::{
    op::{Message, OpCode},
    rr::{Name, RData, Record},
};

/// Answers A queries for `records` on a thread of its own, until the process ends.
pub fn serve(records: impl Iterator<Item = (String, Ipv4Addr)>) -> SocketAddr {
    let records: HashMap<Name, Ipv4Addr> =
        records.map(|(name, address)| (Name::from_ascii(name + ".").unwrap(), address)).collect();
    let address = support::ports::reserve();
    let socket = UdpSocket::bind(address).unwrap();
    std::thread::spawn(move || {
        let mut packet = [0; 1232];
        while let Ok((length, client)) = socket.recv_from(&mut packet) {
            let query = Message::from_vec(&packet[..length]).unwrap();
            let name = query.queries[0].name().clone();
            let data = RData::A(records[&name].into());
            let mut reply = Message::response(query.id, OpCode::Query);
            reply.queries = query.queries;
            reply.add_answer(Record::from_rdata(name, 30, data));
            let _ = socket.send_to(&reply.to_vec().unwrap(), client);
        }
    });
    address
}
