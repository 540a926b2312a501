use std::{fmt::Debug, io};

use super::*;
use crate::edge::object::{Id, Object};

async fn read<M: Message + Default>(mut bytes: &[u8], limit: usize) -> io::Result<M> {
    frame::receive(&mut bytes, limit).await
}

async fn assert_frame<M: Message + Default + PartialEq + Debug>(body: &[u8], message: M) {
    let bytes = [&[0, 0, 0, body.len() as u8, 0], body].concat();
    assert_eq!((frame::encode(&message), read::<M>(&bytes, 256).await.unwrap()), (bytes, message));
}

#[tokio::test]
async fn version_1_is_stable_byte_for_byte() {
    let hello =
        Hello { versions: vec![1], node: "a".into(), token: "t".into(), replica_key: vec![7], ..Hello::default() };
    assert_frame(b"\x0a\x01\x01\x12\x01a\x1a\x01t\x22\x01\x07", hello).await;
    let to_hub = ToHub {
        digest: vec![1],
        inventory: Some(Inventory { held: [("i".into(), 2)].into() }),
        stored: true,
        store_failed: true,
        report: Some(Report { sessions: [("a".into(), SyncState::InSync.into())].into(), ..Report::default() }),
        ..ToHub::default()
    };
    let body = b"\x0a\x08\x01\0\0\0\0\0\0\0\x12\x0e\x0a\x0c\x0a\x01i\x11\x02\0\0\0\0\0\0\0\x18\x01\x20\x01\
                 \x2a\x07\x0a\x05\x0a\x01a\x10\x03";
    assert_frame(body, to_hub).await;
    let to_node = ToNode {
        welcome: Some(Welcome { version: 1, time: 2, revision: 0 }),
        refusal: Some(Refusal { message: "m".into(), not_selected: true, ..Refusal::default() }),
        trust: Some(Trust { authorities: "c".into(), urls: vec!["u".into()] }),
        differing: vec![3],
        changes: vec![Change { id: "i".into(), json: "j".into(), delta: Some(Delta { base: 4, zstd: "z".into() }) }],
        commit: true,
        ..ToNode::default()
    };
    let body = b"\x0a\x04\x08\x01\x10\x02\x12\x05\x0a\x01m\x10\x01\x1a\x06\x0a\x01c\x12\x01u\x22\x01\x03\
                 \x2a\x14\x0a\x01i\x12\x01j\x1a\x0c\x09\x04\0\0\0\0\0\0\0\x12\x01z\x30\x01";
    assert_frame(body, to_node).await;

    let object = Object::from_json(br#"{"metadata":{"name":"a"},"kind":"Service"}"#.into()).unwrap();
    assert_eq!(digest::of([(&Id::from("v1/services/shop/a"), object.hash)].into_iter())[174], 0xb2b08ea151d113c3);
}

#[tokio::test]
async fn a_compression_bomb_is_refused() {
    let bomb = frame::encode(&Hello { token: "a".repeat(1 << 20), ..Hello::default() });
    assert!(bomb.len() < 200);
    assert!(read::<Hello>(&bomb, frame::MAX_BYTES).await.is_ok());
    assert_eq!(read::<Hello>(&bomb, frame::MAX_HELLO_BYTES).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
}

#[tokio::test]
async fn a_damaged_frame_never_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let base = Object::from_json(br#"{"metadata":{"name":"a"}}"#.into()).unwrap();
    for _ in 0..2000 {
        let json: Vec<u8> = (0..random.usize(..600)).map(|_| random.u8(..4)).collect();
        let delta = Delta::between(&base, &base);
        let message = ToNode { changes: vec![Change { id: "i".into(), json, delta }], ..ToNode::default() };
        let mut bytes = frame::encode(&message);
        assert_eq!(read::<ToNode>(&bytes, 1024).await.unwrap(), message);
        assert!(read::<ToNode>(&bytes[..random.usize(..bytes.len())], 1024).await.is_err());
        let place = random.usize(..bytes.len());
        bytes[place] = random.u8(..);
        for change in read::<ToNode>(&bytes, 1024).await.unwrap_or_default().changes {
            let _ = change.delta.and_then(|delta| delta.apply(&base));
        }
    }
}
