use redb::TableDefinition;

use super::*;
use crate::{
    edge::node::{overrides::LocalOverrides, store::Store, tokens::TokenKey},
    k8s::kind::{SECRET, SERVICE},
};

const SERVICE_JSON: &[u8] = br#"{"metadata":{"name":"a"},"kind":"Service"}"#;
const SECRET_JSON: &[u8] = br#"{"metadata":{"name":"a"},"kind":"Secret"}"#;
const OVERRIDES: &str = r#"{"pods":{"v1/pods/shop/a":{"uid":"u","addresses":["10.0.0.1"],"ready":true,"reported":true,"status":{}}},"nodeStatus":null}"#;
const TOKENS: &str =
    r#"[[{"account":{"namespace":"shop","name":"default"},"pod":"a","podUid":"u","audiences":[],"seconds":3607},"t"]]"#;

/// Writes a store in format 1 without the code under test.
fn sample(format: &str) -> (tempfile::TempDir, StateDir) {
    let scratch = tempfile::tempdir().unwrap();
    let store = scratch.path().join("store");
    fs::create_dir(&store).unwrap();
    fs::write(store.join("6a3ab93ba31557ca.json"), SECRET_JSON).unwrap();
    let database = Database::create(store.join("index.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut objects = transaction.open_table(TableDefinition::<&str, (u64, &[u8])>::new("objects")).unwrap();
    objects.insert("v1/services/shop/a", (0xb2b08ea151d113c3, SERVICE_JSON)).unwrap();
    objects.insert("v1/secrets/shop/a", (0x6a3ab93ba31557ca, &[][..])).unwrap();
    let mut notes = transaction.open_table(TableDefinition::<&str, &str>::new("notes")).unwrap();
    for (name, note) in [("format", format), ("node", "shop-1"), ("overlay", OVERRIDES), ("tokens", TOKENS)] {
        notes.insert(name, note).unwrap();
    }
    drop((objects, notes));
    transaction.commit().unwrap();
    let folder = StateDir::open(scratch.path()).unwrap();
    (scratch, folder)
}

#[test]
fn a_store_of_version_1_is_read() {
    let (_scratch, folder) = sample("1");
    let (_, objects, notes) = Disk::open(&folder, "shop-1").unwrap();
    assert_eq!(
        [&*SERVICE, &*SECRET].map(|kind| objects[&Id::new(kind, "shop", "a")].json()),
        [SERVICE_JSON, SECRET_JSON]
    );
    let overrides: LocalOverrides = serde_json::from_str(&notes["overlay"]).unwrap();
    assert_eq!(serde_json::to_string(&overrides).unwrap(), OVERRIDES);
    let tokens: Vec<(TokenKey, String)> = serde_json::from_str(&notes["tokens"]).unwrap();
    assert_eq!(serde_json::to_string(&tokens).unwrap(), TOKENS);
}

#[test]
fn a_foreign_store_is_set_aside_until_the_copy_is_dropped() {
    for (format, node) in [("2", "shop-1"), ("1", "shop-2")] {
        let (_scratch, folder) = sample(format);
        let store = Store::open(&folder, node, "", Default::default(), &Default::default()).unwrap();
        assert!(store.with_objects(|objects| objects.is_empty()));
        assert!(folder.path("damaged.redb").exists());
        assert!(!folder.path("store/6a3ab93ba31557ca.json").exists());
        store.clear();
        assert!(!folder.path("damaged.redb").exists());
    }
}
