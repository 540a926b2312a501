//! Asks a resolver for a name, and compares its answer with what Moorline has published.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use hickory_proto::{
    op::{Edns, Message, Query},
    rr::{Name, RecordType},
};

use super::echo::connect_udp;
use crate::util::error::Error;

const PORT: u16 = 53;
const MAX_ANSWER_BYTES: u16 = 1232;

/// An address, with or without a port.
pub fn server_address(text: &str) -> Result<SocketAddr, String> {
    let without_port = |_| text.trim().parse::<IpAddr>().map(|address| SocketAddr::new(address, PORT));
    text.trim().parse().or_else(without_port).map_err(|_| "write an IP address, with an optional port".into())
}

/// The first server in resolv.conf. Without one, the C library asks this machine.
pub fn system_resolver() -> SocketAddr {
    let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let first = settings.lines().find_map(|line| server_address(line.strip_prefix("nameserver")?).ok());
    first.unwrap_or((Ipv4Addr::LOCALHOST, PORT).into())
}

/// The answer may have further values, because several clusters can share a name.
pub async fn expect(server: SocketAddr, name: &str, type_: &str, values: &[String]) -> Result<(), Error> {
    let record_type: RecordType = type_.parse()?;
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_labels(name.split('.').map(str::as_bytes))?, record_type));
    query.edns.get_or_insert_with(Edns::new).set_max_payload(MAX_ANSWER_BYTES);
    let (socket, mut datagram) = (connect_udp(server).await?, vec![0; MAX_ANSWER_BYTES.into()]);
    socket.send(&query.to_vec()?).await?;
    let length = socket.recv(&mut datagram).await?;
    let answer = Message::from_vec(&datagram[..length])?;

    let plain = |value: &str| value.trim_end_matches('.').to_lowercase();
    let records = answer.answers.iter().filter(|record| record.record_type() == record_type);
    let found: Vec<String> = records.map(|record| plain(&record.data.to_string())).collect();
    match values.iter().find(|value| !found.contains(&plain(value))) {
        _ if found.is_empty() => Err(format!("{name} has no {type_} record: {}", answer.response_code).into()),
        None => Ok(()),
        Some(missing) => Err(format!("{name} lacks {missing}, and has {}", found.join(" ")).into()),
    }
}
