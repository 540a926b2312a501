//! A small DNS client, so that neither the tests nor the demo need dig.

use std::{
    fmt,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use hickory_proto::{
    op::{Edns, Message, Query, ResponseCode},
    rr::{Name, Record, RecordType},
};

use super::wait;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Answer(pub Message);

pub fn question(name: &str, type_: &str) -> Message {
    let name = Name::from_ascii(format!("{}.", name.trim_end_matches('.'))).unwrap();
    let mut message = Message::query();
    message.add_query(Query::query(name, type_.parse().unwrap()));
    message
}

pub fn over_udp(server: SocketAddr, message: &Message) -> io::Result<Answer> {
    let socket = UdpSocket::bind((server.ip(), 0))?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.send(&message.to_vec().unwrap())?;
    let mut packet = vec![0; 65_535];
    let length = socket.recv(&mut packet)?;
    Message::from_vec(&packet[..length]).map(Answer).map_err(io::Error::other)
}

/// The messages of a zone transfer are joined into one.
pub fn over_tcp(server: SocketAddr, message: &Message) -> io::Result<Answer> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let packet = message.to_vec().unwrap();
    stream.write_all(&[&(packet.len() as u16).to_be_bytes(), &packet[..]].concat())?;
    let mut next = || {
        let mut length = [0; 2];
        stream.read_exact(&mut length)?;
        let mut packet = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut packet)?;
        Message::from_vec(&packet).map_err(io::Error::other)
    };
    let mut answer = next()?;
    let soas =
        |answer: &Message| answer.answers.iter().filter(|record| record.record_type() == RecordType::SOA).count();
    while message.queries[0].query_type == RecordType::AXFR && soas(&answer) == 1 {
        answer.answers.append(&mut next()?.answers);
    }
    Ok(Answer(answer))
}

/// Asks as dig does: over UDP with EDNS, and again over TCP if the answer is truncated.
pub fn try_query(server: SocketAddr, name: &str, type_: &str) -> io::Result<Answer> {
    let (mut message, mut edns) = (question(name, type_), Edns::new());
    edns.set_max_payload(1232);
    message.set_edns(edns);
    if type_ != "AXFR" {
        let answer = over_udp(server, &message)?;
        if !answer.0.truncation {
            return Ok(answer);
        }
    }
    over_tcp(server, &message)
}

/// Waits until the server answers at all.
#[track_caller]
pub fn query(server: SocketAddr, name: &str, type_: &str) -> Answer {
    wait::until_ok(&format!("an answer for {name} {type_}"), || try_query(server, name, type_))
}

/// What `dig +short` would print for records of this type, sorted.
#[track_caller]
pub fn values(server: SocketAddr, name: &str, type_: &str) -> Vec<String> {
    query(server, name, type_).values()
}

/// `expected` must be sorted.
#[track_caller]
pub fn wait_for(server: SocketAddr, name: &str, type_: &str, expected: &[&str]) {
    wait::until_eq(&format!("{name} {type_}"), || values(server, name, type_), expected);
}

impl Answer {
    /// NOERROR, NXDOMAIN and so on.
    pub fn status(&self) -> String {
        match self.0.response_code {
            ResponseCode::BADSIG => "BADVERS".into(),
            code => format!("{code:?}").to_uppercase(),
        }
    }

    /// The values of the type that was asked for, sorted.
    pub fn values(&self) -> Vec<String> {
        let asked = |record: &&Record| self.0.queries.iter().any(|query| query.query_type == record.record_type());
        let mut values: Vec<_> = self.0.answers.iter().filter(asked).map(|record| record.data.to_string()).collect();
        values.sort();
        values
    }

    /// The answer section as dig shows it, sorted.
    pub fn lines(&self) -> Vec<String> {
        let line = |r: &Record| format!("{}\t{}\tIN\t{}\t{}", r.name.to_ascii(), r.ttl, r.record_type(), r.data);
        let mut lines: Vec<_> = self.0.answers.iter().map(line).collect();
        lines.sort();
        lines
    }
}

/// Like `dig +noall +answer`, but an empty answer shows its status.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.answers.is_empty() {
            return writeln!(f, ";; status: {}, no answer", self.status());
        }
        self.lines().iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
