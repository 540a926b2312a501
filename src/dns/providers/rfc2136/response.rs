//! Decodes a server's response, and checks its TSIG signature (RFC 8945).
//!
//! hickory does both only for a message of which it understands every record. One unusual record of somebody else's
//! would then spoil each transfer of its zone. It also insists on a signature in each message of a transfer.

use hickory_proto::{
    op::{Header, Query, ResponseCode},
    rr::{self, RData, Record, RecordType, TSigner, rdata::TSIG},
    serialize::binary::{BinDecodable, BinDecoder, BinEncoder},
};

use crate::dns::records::Type;

/// How many messages of a transfer may come unsigned in a row (RFC 8945, section 5.3.1).
const MAX_UNSIGNED_MESSAGES: usize = 99;

pub struct Response {
    pub code: ResponseCode,
    pub is_authoritative: bool,
    /// A record that is of no type that Moorline publishes, or that cannot be decoded, has no data.
    pub answers: Vec<Record>,
    pub authorities: Vec<Record>,
    pub signature: Option<Signature>,
}

pub struct Signature {
    key_name: rr::Name,
    pub tsig: TSIG,
    /// Where the signature's record starts in the message.
    offset: usize,
}

fn read_record(decoder: &mut BinDecoder) -> Option<Record> {
    let mut whole = BinDecoder::clone(decoder, decoder.index().try_into().ok()?);
    let name = rr::Name::read(decoder).ok()?;
    let fixed = decoder.read_slice(10).ok()?.unverified();
    let type_ = u16::from_be_bytes([fixed[0], fixed[1]]);
    decoder.read_slice(u16::from_be_bytes([fixed[8], fixed[9]]).into()).ok()?;
    let is_read = RecordType::from(type_) == RecordType::TSIG || Type::ALL.iter().any(|known| *known as u16 == type_);
    let decoded = is_read.then(|| Record::read(&mut whole).ok()).flatten();
    let ttl = u32::from_be_bytes([fixed[4], fixed[5], fixed[6], fixed[7]]);
    Some(decoded.unwrap_or_else(|| Record::update0(name, ttl, type_.into())))
}

impl Response {
    /// `None` if the bytes are no DNS message.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(bytes);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        for _ in 0..counts.queries {
            Query::read(&mut decoder).ok()?;
        }
        let answers = (0..counts.answers).map(|_| read_record(&mut decoder)).collect::<Option<_>>()?;
        let authorities = (0..counts.authorities).map(|_| read_record(&mut decoder)).collect::<Option<_>>()?;
        let mut signature = None;
        for _ in 0..counts.additionals {
            let offset = decoder.index();
            // A signature counts only as the last record.
            signature = match read_record(&mut decoder)? {
                Record { name: key_name, data: RData::TSIG(tsig), .. } => Some(Signature { key_name, tsig, offset }),
                _ => None,
            };
        }
        let (code, is_authoritative) = (metadata.response_code, metadata.authoritative);
        Some(Self { code, is_authoritative, answers, authorities, signature })
    }
}

/// Checks the messages that answer one request. Each signature covers the one before it, and all messages since.
pub struct Verifier {
    signer: TSigner,
    previous_mac: Vec<u8>,
    is_first: bool,
    unsigned: Vec<Vec<u8>>,
}

impl Verifier {
    pub fn new(signer: TSigner, request_mac: Vec<u8>) -> Self {
        Self { signer, previous_mac: request_mac, is_first: true, unsigned: Vec::new() }
    }

    /// Whether a signature has covered every message so far.
    pub fn has_verified_all(&self) -> bool {
        self.unsigned.is_empty()
    }

    /// Returns false if the message is forged, or lacks a signature that it must have. `now` is in seconds since 1970.
    pub fn accept(&mut self, bytes: &[u8], signature: Option<&Signature>, now: u64) -> bool {
        let Some(signature @ Signature { key_name, tsig, .. }) = signature else {
            self.unsigned.push(bytes.into());
            return !self.is_first && self.unsigned.len() <= MAX_UNSIGNED_MESSAGES;
        };
        let is_valid = key_name == self.signer.signer_name()
            && tsig.algorithm == *self.signer.algorithm()
            && tsig.time.abs_diff(now) <= tsig.fudge.into()
            && self.signed_bytes(bytes, signature).is_some_and(|signed| self.signer.verify(&signed, &tsig.mac).is_ok());
        if is_valid {
            (self.previous_mac, self.is_first, self.unsigned) = (tsig.mac.clone(), false, Vec::new());
        }
        is_valid
    }

    fn signed_bytes(&self, bytes: &[u8], Signature { key_name, tsig, offset }: &Signature) -> Option<Vec<u8>> {
        // The message as it was before it was signed: with its original ID, and one additional record fewer.
        let mut message = bytes.get(..*offset)?.to_vec();
        let additionals = u16::from_be_bytes([message[10], message[11]]).checked_sub(1)?;
        message[..2].copy_from_slice(&tsig.oid.to_be_bytes());
        message[10..12].copy_from_slice(&additionals.to_be_bytes());
        let mut variables = Vec::new();
        if self.is_first {
            tsig.emit_tsig_for_mac(&mut BinEncoder::new(&mut variables), key_name).ok()?;
        } else {
            variables.extend(tsig.time.to_be_bytes()[2..].iter().chain(&tsig.fudge.to_be_bytes()));
        }
        let mac_length = u16::try_from(self.previous_mac.len()).ok()?.to_be_bytes();
        Some([&mac_length[..], &self.previous_mac, &self.unsigned.concat(), &message, &variables].concat())
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::{
        op::{Message, OpCode},
        rr::{
            TSigResponseContext,
            rdata::tsig::{TsigAlgorithm, make_tsig_record},
        },
    };

    use super::*;

    const NOW: u64 = 1000;

    /// Three messages of a transfer, of which the middle one is unsigned, and a verifier for them.
    fn transfer() -> (Verifier, [Vec<u8>; 3]) {
        let key_name = rr::Name::from_ascii("key.").unwrap();
        let signer = TSigner::new(vec![1], TsigAlgorithm::HmacSha256, key_name.clone(), 300).unwrap();
        let [mut first, middle, mut last] = [1, 2, 3].map(|host| {
            let mut message = Message::response(7, OpCode::Query);
            message.add_answer(Record::from_rdata(
                key_name.clone(),
                60,
                RData::A(std::net::Ipv4Addr::new(192, 0, 2, host).into()),
            ));
            message
        });
        let bytes = |message: &Message| message.to_vec().unwrap();
        let signature =
            TSigResponseContext::new(7, NOW, signer.clone(), vec![9; 32], None).sign(&bytes(&first)).unwrap();
        let timers = [0, 0, 0, 0, 0x03, 0xe8, 0x01, 0x2c];
        let mac =
            signer.sign(&[&[0, 32], &*signature.data.mac, &bytes(&middle), &bytes(&last), &timers].concat()).unwrap();
        last.set_signature(make_tsig_record(key_name, signature.data.clone().set_mac(mac)).into());
        first.set_signature(signature);
        (Verifier::new(signer, vec![9; 32]), [&first, &middle, &last].map(bytes))
    }

    fn accept(verifier: &mut Verifier, bytes: &[u8]) -> bool {
        verifier.accept(bytes, Response::decode(bytes).unwrap().signature.as_ref(), NOW)
    }

    #[test]
    fn a_later_signature_covers_an_unsigned_message() {
        let (mut verifier, messages) = transfer();
        let states = messages.map(|message| (accept(&mut verifier, &message), verifier.has_verified_all()));
        assert_eq!(states, [(true, true), (true, false), (true, true)]);
    }

    #[test]
    fn a_forged_or_an_endless_unsigned_part_is_refused() {
        let (mut verifier, [first, mut middle, last]) = transfer();
        assert!(!accept(&mut transfer().0, &middle), "the first message must be signed");
        *middle.last_mut().unwrap() = 99;
        assert_eq!([&first, &middle, &last].map(|message| accept(&mut verifier, message)), [true, true, false]);
        assert_eq!((1..=100).find(|_| !accept(&mut verifier, &middle)), Some(99));
    }
}
