//! Fuzz targets for what comes from a neighbour, from a caller of the tunnel and from a container's log.

use prost::Message;

use super::lines;
use crate::{
    edge::{
        containerd::full_name,
        hub::reads::path_of,
        node::{
            api::log_file::Decoder,
            site::protocol::{Greeting, Report, Update},
        },
        protocol::stream::Read,
        tunnel::connect,
    },
    wellknown::site::Announcement,
};

/// No reported pod is ready without an address or has two of one family, and a report survives being sent on.
pub fn site_messages(input: &[u8]) {
    let _ = (Greeting::decode(input), Announcement::parse(&String::from_utf8_lossy(input)));
    let Ok(Update { report: Some(report) }) = Update::decode(input) else { return };
    let pods = report.pod_states();
    for state in pods.values() {
        let ipv4 = state.addresses.iter().filter(|address| address.is_ipv4()).count();
        assert!(ipv4 <= 1 && state.addresses.len() - ipv4 <= 1 && (!state.ready || !state.addresses.is_empty()));
    }
    assert_eq!(Report::new(0, 0, &pods).pod_states(), pods);
}

/// No text gets out of a status line, or out of its place in the path that the hub reads.
pub fn tunnel_requests(input: &[u8]) {
    for head in [input, &[b"CONNECT ", input, b" HTTP/1.1\r\n\r\n"].concat()] {
        assert!(connect::parse(head).is_none_or(|target| !target.host.contains(['/', '@', ' '])));
    }
    let refusal = connect::refusal(&String::from_utf8_lossy(input));
    assert_eq!((refusal.matches('\n').count(), refusal.matches('\r').count()), (3, 3));
    let [namespace, query] = lines(input);
    if let Some((_, path)) = path_of(&Read { resource: "discovery.k8s.io/v1/endpointslices".into(), namespace, query })
    {
        let (path, _) = path.split_once('?').unwrap();
        assert!(
            path.ends_with("/endpointslices") && [4, 6].contains(&path.matches('/').count()) && !path.contains("/.")
        );
    }
}

/// A line of a log never grows, and no image's name panics.
pub fn log_lines(input: &[u8]) {
    let mut decoder = Decoder::new("2026-01-01T00:00:00Z".parse().ok().filter(|_| input.len().is_multiple_of(2)), true);
    for line in input.split_inclusive(|byte| *byte == b'\n') {
        for line in [line, &[b"2026-01-01T00:00:01Z stdout ", line].concat()] {
            let mut out = Vec::new();
            decoder.decode(line, &mut out);
            assert!(out.len() <= line.len());
        }
    }
    full_name(&String::from_utf8_lossy(input));
}
