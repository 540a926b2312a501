//! Exchanges TSIG-signed DNS messages with a server, over one TCP connection that is reopened as needed.

use std::{io, time::Duration};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::rdata::tsig::TsigError,
};
use k8s_openapi::jiff::Timestamp;
use tokio::{net::TcpStream, time::timeout};

use super::{
    config::Config,
    response::{Response, Verifier},
};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        address::ServerAddress,
        providers::Error,
        tcp::{read_message, write_message},
    },
};

const DEADLINE: Duration = Duration::from_secs(10);

pub struct Client {
    pub config: Config,
    stream: Option<TcpStream>,
    /// Checks the signatures of the responses to the last request.
    verifier: Option<Verifier>,
    /// The server answered the last request with BADKEY.
    pub key_was_unknown: bool,
}

impl Client {
    pub fn new(config: Config) -> Self {
        Self { config, stream: None, verifier: None, key_was_unknown: false }
    }

    /// Sends a request, and returns the first message of the response.
    pub async fn exchange(&mut self, mut message: Message) -> Result<Response, Error> {
        self.key_was_unknown = false;
        let unsendable = |error| Error::rejected(format!("The request cannot be encoded ({error})."));
        if let Some(signer) = &self.config.signer {
            message.finalize(signer, now()).map_err(unsendable)?;
            let mac = message.signature().map(|signature| signature.data.mac.clone());
            self.verifier = Some(Verifier::new(signer.clone(), mac.unwrap_or_default()));
        }
        let request = message.to_vec().map_err(unsendable)?;
        let was_open = self.stream.is_some();
        let mut answer = self.transmit(Some(&request)).await;
        // Servers close idle connections, so try a new one. Repeating an update is safe: if the first copy arrived,
        // the prerequisites guard the second.
        if was_open && answer.is_err() {
            answer = self.transmit(Some(&request)).await;
        }
        self.verify(answer).inspect_err(|_| self.disconnect())
    }

    /// Fails unless the last message of a transfer was signed, which vouches for the unsigned ones before it.
    pub fn end_transfer(&self) -> Result<(), Error> {
        if self.verifier.as_ref().is_none_or(Verifier::has_verified_all) { Ok(()) } else { Err(self.unsigned()) }
    }

    fn unsigned(&self) -> Error {
        let server = &self.config.server;
        let message = format!("The answer of {server} is not signed with the TSIG key. Check that it has the key.");
        Error::down(DnsReason::Unauthorized, message)
    }

    /// The next message of a zone transfer.
    pub async fn next_message(&mut self) -> Result<Response, Error> {
        let answer = self.transmit(None).await;
        self.verify(answer).inspect_err(|_| self.disconnect())
    }

    /// Call this after abandoning a response, so that its remainder is not mistaken for the next response.
    pub fn disconnect(&mut self) {
        self.stream = None;
    }

    /// Sends `request`, if there is one, and reads one message.
    async fn transmit(&mut self, request: Option<&[u8]>) -> io::Result<Vec<u8>> {
        let exchange = async {
            // The stream is put back only on success, so that a failure leaves no half-read message in it.
            let mut stream = match self.stream.take() {
                Some(stream) => stream,
                None => TcpStream::connect((&*self.config.server.host, self.config.server.port)).await?,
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

    /// Decodes a response and checks its signature.
    fn verify(&mut self, answer: io::Result<Vec<u8>>) -> Result<Response, Error> {
        let server = &self.config.server;
        let bytes = answer.map_err(|error| {
            let remedy = "Check rfc2136.server, and that it listens on TCP.";
            Error::down(DnsReason::Unreachable, format!("{server} cannot be reached ({}). {remedy}", error.kind()))
        })?;
        let message = Response::decode(&bytes)
            .ok_or_else(|| Error::rejected(format!("The answer of {server} cannot be read. Check rfc2136.server.")))?;
        if let Some(error) = message.signature.as_ref().and_then(|signature| signature.tsig.error) {
            self.key_was_unknown = error == TsigError::BadKey;
            return Err(tsig_error(server, error));
        }
        // Servers leave some refusals unsigned. Trusting a forged refusal is harmless, since it changes no record.
        let is_refusal = matches!(message.code, ResponseCode::Refused | ResponseCode::NotAuth | ResponseCode::NotImp);
        if is_refusal {
            return Ok(Response { answers: Vec::new(), authorities: Vec::new(), ..message });
        }
        let signature = message.signature.as_ref();
        if self.verifier.as_mut().is_some_and(|verifier| !verifier.accept(&bytes, signature, now())) {
            return Err(self.unsigned());
        }
        Ok(message)
    }
}

fn now() -> u64 {
    Timestamp::now().as_second().cast_unsigned()
}

fn tsig_error(server: &ServerAddress, error: TsigError) -> Error {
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
    use hickory_proto::{
        op::OpCode,
        rr::{TSigResponseContext, TSigner, rdata::tsig::TsigAlgorithm},
    };

    use super::{
        super::{config::MAX_CLOCK_SKEW, records::wire_name},
        *,
    };

    #[test]
    fn a_clock_that_is_off_and_an_unsigned_answer_are_each_named() {
        let signer =
            TSigner::new(vec![1], TsigAlgorithm::HmacSha256, wire_name("key").unwrap(), MAX_CLOCK_SKEW).unwrap();
        let mut client =
            Client::new(Config { server: ServerAddress::parse("127.0.0.1").unwrap(), signer: Some(signer.clone()) });
        client.verifier = Some(Verifier::new(signer.clone(), Vec::new()));
        let mut answer = Message::response(1, OpCode::Update);
        let mut reason =
            |answer: &Message| client.verify(Ok(answer.to_vec().unwrap())).err().unwrap().into_fault().reason;
        assert_eq!(reason(&answer), DnsReason::Unauthorized);

        answer.metadata.response_code = ResponseCode::NotAuth;
        let context = TSigResponseContext::new(1, 9000, signer, Vec::new(), Some(TsigError::BadTime));
        answer.set_signature(context.sign(&answer.to_vec().unwrap()).unwrap());
        assert_eq!(reason(&answer), DnsReason::ClockSkew);
    }

    #[tokio::test]
    async fn what_follows_a_bad_answer_is_not_taken_for_the_next_one() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = ServerAddress::parse(&listener.local_addr().unwrap().to_string()).unwrap();
        let mut client = Client::new(Config { server, signer: None });
        let answer = |code| Message::error_msg(1, OpCode::Update, code).to_vec().unwrap();
        let connections = [vec![b"junk".to_vec(), answer(ResponseCode::NoError)], vec![answer(ResponseCode::NXRRSet)]];
        let _server = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            let mut open = Vec::new();
            for messages in connections {
                let (mut stream, _) = listener.accept().await.unwrap();
                read_message(&mut stream, usize::MAX).await.unwrap();
                for message in messages {
                    write_message(&mut stream, &message).await.unwrap();
                }
                open.push(stream);
            }
        }));
        let error = client.exchange(Message::query()).await.err().unwrap().into_fault();
        assert!(error.message.contains("cannot be read"), "{error:?}");
        assert_eq!(client.exchange(Message::query()).await.ok().unwrap().code, ResponseCode::NXRRSet);
    }
}
