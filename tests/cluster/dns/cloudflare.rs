//! Cloudflare's batches, pages, TTLs, proxy and rate limit, on a stand-in.

use std::time::{Duration, Instant};

use serde_json::json;
use support::{
    cluster::Cluster,
    operator::Operator,
    servers::{cloudflare::Cloudflare, put_secret},
};

use super::{ONLY_DNS, bind, edit, plan, pointing, provide, ready, ready_saying, remove};

#[test]
fn cloudflare_is_used_within_its_documented_limits() {
    let (cluster, server) = (&Cluster::start(), &Cloudflare::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let provider = provide(cluster, "cloudflare", server.spec(cluster));
    ready(cluster, &provider, "True");
    the_ttl_and_the_proxy_follow_the_settings(cluster, server, &provider);
    large_changes_are_split(cluster, server);
    assert_eq!(plan(cluster, "cloudflare"), [""; 0], "every page is read back as it was written");
    assert_eq!(server.0.state().violations, [""; 0]);

    // After a 429 nothing is sent for as long as Retry-After asks.
    server.0.state().blocked_until = Some(Instant::now() + Duration::from_secs(3600));
    let earlier = server.0.state().requests.len();
    let late = bind(cluster, "late", pointing(&["late.example.com"], &["192.0.2.1"]));
    ready(cluster, &provider, "False/Throttled");
    server.0.state().blocked_until = None;
    ready(cluster, &late, "True");
    let times: Vec<_> = server.0.state().requests[earlier..].iter().map(|(time, _)| *time).collect();
    assert!(times.windows(2).any(|pair| pair[1] - pair[0] >= Duration::from_secs(2)), "{times:?}");

    edit(cluster, &provider, json!({"zones": ["example.org"]}));
    ready_saying(cluster, &provider, "False/ZoneRefused", "does not contain example.org");
    put_secret(cluster, "cloudflare", &[("token", "revoked")]);
    ready_saying(cluster, &provider, "False/Unauthorized", "DNS Edit");
}

fn the_ttl_and_the_proxy_follow_the_settings(cluster: &Cluster, server: &Cloudflare, provider: &str) {
    server.replace("example.com", "TXT", "v=spf1 -all");
    let apex = bind(cluster, "apex", pointing(&["example.com"], &["lb.example.net"]));
    ready(cluster, &apex, "True");
    let settings = || {
        server
            .records("example.com", "CNAME")
            .iter()
            .map(|r| json!([r["id"], r["ttl"], r["proxied"]]))
            .collect::<Vec<_>>()
    };
    let id = settings()[0][0].clone();
    assert_eq!(settings(), [json!([id, 60, false])]);
    edit(cluster, provider, json!({"cloudflare": {"proxied": true}}));
    support::wait::until_eq("the record", settings, [json!([id, 1, true])]);
    edit(
        cluster,
        &apex,
        json!({"ttl": 300, "cloudflare": {"proxied": false}, "source": {"targets": ["other.example.net"]}}),
    );
    ready(cluster, &apex, "True");
    assert_eq!(settings(), [json!([id, 300, false])], "the record is changed in place, so it is never missing");
}

fn large_changes_are_split(cluster: &Cluster, server: &Cloudflare) {
    let names: Vec<_> = (0..250).map(|n| format!("name-{n}.example.com")).collect();
    ready(cluster, &bind(cluster, "many", json!({"names": names, "source": {"targets": ["192.0.2.1"]}})), "True");
    let addresses = |first: u8| (0..=255).map(|n| format!("{first}.51.100.{n}")).collect::<Vec<_>>();
    let large = bind(
        cluster,
        "large",
        json!({"names": ["large.example.com"], "maxAddresses": 300, "source": {"targets": addresses(198)}}),
    );
    ready(cluster, &large, "True/Published");
    edit(cluster, &large, json!({"source": {"targets": addresses(199)}}));
    ready(cluster, &large, "True/Published");
    let values = server.values("large.example.com", "A");
    assert!(values.len() == 256 && values.iter().all(|value| value.starts_with("199.")), "{values:?}");
    remove(cluster, &large);
    assert_eq!(server.values("_moorline.large.example.com", "TXT"), [""; 0]);
}
