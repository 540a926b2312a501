//! Connects and authenticates to a hub's relay.

use std::net::IpAddr;

use ring::hmac;

use super::protocol::{self, Frame, Reader, malformed};
use crate::{
    hub::{
        GREETING_DEADLINE, Service,
        dial::{self, HubStream},
    },
    settings::HubUrl,
    util::{dialer::Dialer, error::Error, text::clipped},
    wellknown::wireguard::PrivateKey,
};

const MAX_REFUSAL_BYTES: usize = 200;

pub enum Credential<'a> {
    Node(&'a PrivateKey),
    Replica(&'a [u8]),
}

pub struct Session {
    pub stream: HubStream,
    pub reader: Reader,
    /// Where the hub sees this connection come from. Behind a proxy or a load balancer, that is its address.
    pub observed_address: IpAddr,
}

pub async fn connect(
    dialer: &Dialer,
    url: &HubUrl,
    authorities: &str,
    credential: Credential<'_>,
) -> Result<Session, Error> {
    let greet = async {
        let mut stream = dial::connect(dialer, url, authorities, None, Service::Relay).await?;
        if stream.get_ref().1.alpn_protocol().is_none() {
            return Err("this hub has no relay; upgrade the operator".into());
        }
        let mut reader = Reader::default();
        let Frame::Challenge(challenge) = reader.receive(&mut stream).await? else { return Err(malformed().into()) };
        match credential {
            Credential::Replica(secret) => Frame::ReplicaHello(secret).send(&mut stream).await?,
            Credential::Node(key) => {
                let (hmac_key, message) =
                    protocol::proof_inputs(key, &challenge, stream.get_ref().1).ok_or_else(malformed)?;
                let proof = hmac::sign(&hmac_key, &message);
                Frame::NodeHello { key: key.public, proof: proof.as_ref() }.send(&mut stream).await?;
            }
        }
        match reader.receive(&mut stream).await? {
            Frame::Welcome(observed_address) => Ok(Session { stream, reader, observed_address }),
            Frame::Refusal(message) => Err(format!("refused: {}", clipped(message, MAX_REFUSAL_BYTES)).into()),
            _ => Err(malformed().into()),
        }
    };
    tokio::time::timeout(GREETING_DEADLINE, greet).await.map_err(|_| "no answer in time")?
}
