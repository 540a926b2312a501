//! Servers on loopback for the providers to write to. They are real, except for the two built on `mock`.

pub mod cloudflare;
pub mod consul;
mod mock;
pub mod moto;
pub mod nameserver;
pub mod webhook;

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::cluster::{Cluster, NAMESPACE};

/// Makes or replaces a Secret in the operator's namespace.
pub fn put_secret(cluster: &Cluster, name: &str, values: &[(&str, &str)]) {
    let data: serde_json::Map<_, _> =
        values.iter().map(|(key, value)| ((*key).into(), json!(STANDARD.encode(value)))).collect();
    let metadata = json!({"name": name, "namespace": NAMESPACE});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}).to_string());
}

/// The body of a successful answer, or else all that was said. `line` is the method and the path.
pub fn http(server: SocketAddr, line: &str, header: &str, body: &str) -> Result<String, String> {
    let mut answer = String::new();
    let request =
        format!("{line} HTTP/1.0\r\nHost: {server}\r\n{header}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let mut exchange = || {
        let mut stream = TcpStream::connect(server)?;
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)
    };
    exchange().map_err(|error| error.to_string())?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1).is_some_and(|status| status.starts_with('2')) => Ok(body.into()),
        _ => Err(answer),
    }
}
