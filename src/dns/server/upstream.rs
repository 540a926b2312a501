//! Finds the addresses behind a CNAME that leads out of the server's zones.
//!
//! A resolver follows such a CNAME itself. CoreDNS's `forward` plugin and the C library do not, so a pod would get no
//! address. Only the targets of published CNAMEs are ever looked up, so the server is no open resolver.

use std::{net::SocketAddr, time::Duration};

use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr,
};
use parking_lot::RwLock;
use tokio::{net::TcpStream, sync::Semaphore, time::timeout};

use super::wire::Rcode;
use crate::dns::{
    name::Name,
    records::{Type, Value},
    tcp::{read_message, write_message},
};

/// For each resolver. CoreDNS waits two seconds for our answer.
const DEADLINE: Duration = Duration::from_millis(1500);
const MAX_LOOKUPS_AT_ONCE: usize = 128;

pub struct Question {
    pub name: Name,
    pub type_: Type,
}

pub struct Resolved {
    pub rcode: Rcode,
    pub ttl: u32,
    pub addresses: Vec<Value>,
}

pub struct Upstreams {
    pub addresses: RwLock<Vec<SocketAddr>>,
    lookups: Semaphore,
}

impl Upstreams {
    pub fn new() -> Self {
        Self { addresses: RwLock::default(), lookups: Semaphore::new(MAX_LOOKUPS_AT_ONCE) }
    }

    pub fn are_set(&self) -> bool {
        !self.addresses.read().is_empty()
    }

    /// Asks the resolvers in turn. If none answers, the result is SERVFAIL, which a client does not take for a denial.
    pub async fn resolve(&self, question: &Question) -> Resolved {
        if let Ok(_permit) = self.lookups.try_acquire() {
            let addresses = self.addresses.read().clone();
            for address in addresses {
                match timeout(DEADLINE, ask(address, question)).await {
                    Ok(Some(resolved)) => return resolved,
                    _ => {
                        tracing::debug!(upstream = %address, name = %question.name, "an upstream resolver gave no answer")
                    }
                }
            }
        }
        Resolved { rcode: Rcode::ServFail, ttl: 0, addresses: Vec::new() }
    }
}

/// Over TCP, an answer is neither truncated nor easily forged.
async fn ask(resolver: SocketAddr, Question { name, type_ }: &Question) -> Option<Resolved> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(
        rr::Name::from_labels(name.split('.').map(str::as_bytes)).ok()?,
        (*type_ as u16).into(),
    ));
    let mut stream = TcpStream::connect(resolver).await.ok()?;
    write_message(&mut stream, &query.to_vec().ok()?).await.ok()?;
    let answer = Message::from_vec(&read_message(&mut stream, usize::MAX).await.ok()?).ok()?;
    let rcode = match answer.response_code {
        ResponseCode::NoError => Rcode::NoError,
        ResponseCode::NXDomain => Rcode::NxDomain,
        _ => return None,
    };
    // Further CNAMEs are left out, and the addresses get the shortest TTL of the chain.
    let addresses = answer.answers.iter().filter_map(|record| record.data.ip_addr()).map(Value::Address);
    let ttl = answer.answers.iter().map(|record| record.ttl).min().unwrap_or(0);
    Some(Resolved { rcode, ttl, addresses: addresses.filter(|address| address.type_() == *type_).collect() })
}
