//! Signed DNS messages over one TCP connection.

use std::{io, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        TSigVerifier, TSigner,
        rdata::tsig::{TsigAlgorithm, TsigError},
    },
};
use k8s_openapi::jiff::Timestamp;
use tokio::{net::TcpStream, time::timeout};

use super::records::wire_name;
use crate::{
    api::{Tsig, reasons::dns::DnsReason},
    dns::{
        address::ServerAddress,
        name,
        providers::{Error, Secrets, invalid},
        records::ProviderError,
        tcp::{read_message, write_message},
    },
};

const DEADLINE: Duration = Duration::from_secs(10);
/// How far the two clocks may be apart, in seconds.
const FUDGE: u16 = 300;

pub struct Client {
    pub server: ServerAddress,
    signer: Option<TSigner>,
    stream: Option<TcpStream>,
    verifier: Option<TSigVerifier>,
}

pub fn signer(tsig: &Tsig, secrets: &Secrets) -> Result<TSigner, ProviderError> {
    let algorithm = match name::normalized(&tsig.algorithm).unwrap_or_default().replace(['-', '_'], "").as_str() {
        "hmacsha256" | "sha256" => TsigAlgorithm::HmacSha256,
        "hmacsha384" | "sha384" => TsigAlgorithm::HmacSha384,
        "hmacsha512" | "sha512" => TsigAlgorithm::HmacSha512,
        _ => {
            let cure = "Make a key with hmac-sha256, hmac-sha384 or hmac-sha512.";
            return Err(invalid(format!("The TSIG algorithm {:?} is not supported. {cure}", tsig.algorithm)));
        }
    };
    let mut encoded = secrets.value(&tsig.secret_ref)?.to_vec();
    encoded.retain(|byte| !byte.is_ascii_whitespace() && !b"\"=".contains(byte));
    let key = STANDARD_NO_PAD.decode(encoded).map_err(|_| {
        invalid("The TSIG secret is not base64. Store only the secret, as the server's own configuration has it.")
    })?;
    let key_name = name::normalized(&tsig.key_name).ok().and_then(|name| wire_name(&name).ok());
    let key_name = key_name.ok_or_else(|| invalid("tsig.keyName is not a DNS name. Mend it."))?;
    TSigner::new(key, algorithm, key_name, FUDGE).map_err(|error| invalid(error.to_string()))
}

impl Client {
    pub fn new(server: ServerAddress, signer: Option<TSigner>) -> Self {
        Self { server, signer, stream: None, verifier: None }
    }

    /// A client with a connection of its own.
    pub fn another(&self) -> Self {
        Self::new(self.server.clone(), self.signer.clone())
    }

    pub async fn exchange(&mut self, mut message: Message) -> Result<Message, Error> {
        let unsendable = |error| Error::rejected(format!("The request cannot be encoded ({error})."));
        if let Some(signer) = &self.signer {
            self.verifier = message.finalize(signer, Timestamp::now().as_second() as u64).map_err(unsendable)?;
        }
        let request = message.to_vec().map_err(unsendable)?;
        let was_open = self.stream.is_some();
        let mut answer = self.transmit(Some(&request)).await;
        // Servers close idle connections. An update that did arrive fails its prerequisites the second time.
        if was_open && answer.is_err() {
            answer = self.transmit(Some(&request)).await;
        }
        self.accept(answer).inspect_err(|_| self.hang_up())
    }

    /// The next message of a zone transfer.
    pub async fn more(&mut self) -> Result<Message, Error> {
        let answer = self.transmit(None).await;
        self.accept(answer).inspect_err(|_| self.hang_up())
    }

    /// The rest of an answer that was not read to its end must not be taken for the next one.
    pub fn hang_up(&mut self) {
        self.stream = None;
    }

    async fn transmit(&mut self, request: Option<&[u8]>) -> io::Result<Vec<u8>> {
        let exchange = async {
            // Taken out, so that a failure cannot leave half an answer for the next request.
            let mut stream = match self.stream.take() {
                Some(stream) => stream,
                None => TcpStream::connect((&*self.server.host, self.server.port)).await?,
            };
            stream.set_nodelay(true)?;
            if let Some(request) = request {
                write_message(&mut stream, request).await?;
            }
            let answer = read_message(&mut stream, usize::MAX).await?;
            self.stream = Some(stream);
            Ok(answer)
        };
        timeout(DEADLINE, exchange).await?
    }

    fn accept(&mut self, answer: io::Result<Vec<u8>>) -> Result<Message, Error> {
        let server = &self.server;
        let bytes = answer.map_err(|error| {
            let cure = "Check rfc2136.server, and that it listens on TCP.";
            Error::down(DnsReason::Unreachable, format!("{server} cannot be reached ({}). {cure}", error.kind()))
        })?;
        let message = Message::from_vec(&bytes)
            .map_err(|_| Error::rejected(format!("The answer of {server} cannot be read. Check rfc2136.server.")))?;
        if let Some(error) = message.signature().and_then(|signature| signature.data.error) {
            return Err(tsig_failure(server, error));
        }
        // Servers leave some refusals unsigned. Believing one changes no record.
        let is_refusal =
            matches!(message.response_code, ResponseCode::Refused | ResponseCode::NotAuth | ResponseCode::NotImp);
        if !is_refusal && self.verifier.as_mut().is_some_and(|verifier| verifier.verify(&bytes).is_err()) {
            let message = format!("The answer of {server} is not signed with the TSIG key. Check that it has the key.");
            return Err(Error::down(DnsReason::Unauthorized, message));
        }
        Ok(message)
    }
}

fn tsig_failure(server: &ServerAddress, error: TsigError) -> Error {
    let (reason, cause) = match error {
        TsigError::BadKey => {
            (DnsReason::Unauthorized, "does not know the TSIG key (BADKEY). Check keyName and algorithm")
        }
        TsigError::BadTime => (
            DnsReason::ClockSkew,
            "has a clock that is over 5 minutes from the operator's (BADTIME). Set both clocks, as with NTP",
        ),
        _ => (DnsReason::Unauthorized, "has another secret for the TSIG key (BADSIG). Copy its secret into the Secret"),
    };
    Error::down(reason, format!("{server} {cause}."))
}

#[cfg(test)]
mod tests {
    use hickory_proto::{op::OpCode, rr::TSigResponseContext};

    use super::*;

    #[test]
    fn a_clock_that_is_off_and_an_unsigned_answer_are_each_named() {
        let signer = TSigner::new(vec![1], TsigAlgorithm::HmacSha256, wire_name("key").unwrap(), FUDGE).unwrap();
        let mut client = Client::new(ServerAddress::parse("127.0.0.1").unwrap(), Some(signer.clone()));
        client.verifier = Message::query().finalize(&signer, 1000).unwrap();
        let mut answer = Message::response(1, OpCode::Update);
        let mut reason =
            |answer: &Message| client.accept(Ok(answer.to_vec().unwrap())).unwrap_err().into_fault().reason;
        assert_eq!(reason(&answer), DnsReason::Unauthorized);

        answer.metadata.response_code = ResponseCode::NotAuth;
        let context = TSigResponseContext::new(1, 9000, signer, Vec::new(), Some(TsigError::BadTime));
        answer.set_signature(context.sign(&answer.to_vec().unwrap()).unwrap());
        assert_eq!(reason(&answer), DnsReason::ClockSkew);
    }
}
