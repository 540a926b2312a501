//! Fuzz targets for what the agent reads from its UDP port, and for the relay's stream.

use std::sync::LazyLock;

use prost::Message;

use crate::{
    agent::wireguard::{
        datagram::Datagram,
        parts::Reassembly,
        probe::{Probe, ProbeKeys, decode_address, encode_address},
    },
    relay::protocol::Frame,
    wellknown::wireguard::{BackendData, NodeId, PrivateKey},
};

/// Nothing that was not sealed with the right key opens, and a probe's addresses encode to the bytes that they came
/// from.
pub fn probes(input: &[u8]) {
    static KEYS: LazyLock<ProbeKeys> =
        LazyLock::new(|| ProbeKeys::new(&[1; 32].into(), &PrivateKey::from([2; 32]).public).unwrap());
    let mut reassembly = Reassembly::default();
    for mut bytes in input.split(|byte| *byte == b'\n') {
        while let Some(datagram) = Datagram::parse(bytes) {
            match datagram {
                Datagram::Forward { inner, .. } | Datagram::Forwarded { inner, .. } => {
                    bytes = inner;
                    continue;
                }
                Datagram::Probe { sealed, .. } => assert!(KEYS.open(sealed).is_none()),
                Datagram::Part(part) => {
                    assert!(reassembly.add(NodeId([0; 12]), part).is_none_or(|message| message.len() <= input.len()));
                }
                Datagram::Wireguard(_) | Datagram::SessionLost => {}
            }
            break;
        }
    }
    // A peer holds a key, and so can put anything inside a probe.
    if let Ok(probe) = Probe::decode(input) {
        assert!(probe.candidate_addresses().all(|address| probe.candidates.contains(&encode_address(address))));
        let _ = (probe.nat(), decode_address(&probe.observed));
    }
    let _ = BackendData::parse(&String::from_utf8_lossy(input));
}

/// A frame that is accepted reads the same when it is sent on.
pub fn relay_frames(mut input: &[u8]) {
    while let Ok(Some((frame, length))) = Frame::parse(input) {
        let mut encoded = Vec::new();
        frame.encode(&mut encoded);
        assert_eq!(Frame::parse(&encoded).unwrap(), Some((frame, encoded.len())));
        input = &input[length..];
    }
}
