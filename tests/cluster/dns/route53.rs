//! Route 53's paging, limits, throttling and spelling, on moto.

use std::fs;

use serde_json::json;
use support::{
    cluster::Cluster,
    operator::Operator,
    process::Process,
    programs,
    servers::moto::{KEY_ID, Moto},
    wait,
};

use super::{ONLY_DNS, bind, edit, pointing, problems, provide, ready, ready_saying, remove};

#[test]
fn route53_is_used_within_its_documented_limits() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (Cluster::start(), Moto::start());
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "aws", moto.spec(&cluster));
    ready(&cluster, &provider, "True");

    only_the_alias_of_external_dns_is_adopted(&cluster, &moto, &provider);
    let large = many_names_and_a_large_set_fit_the_limits(&cluster, &moto);
    refusals_are_waited_out_or_explained(&cluster, &moto, &provider, &large);

    // A new operator, using the default credential chain, reads every page and finds nothing to change.
    operator.process.stop();
    moto.front.lock().unwrap().requests.clear();
    edit(&cluster, &provider, json!({"route53": {"credentialsSecretRef": null}}));
    let variables = [("AWS_ACCESS_KEY_ID", KEY_ID), ("AWS_SECRET_ACCESS_KEY", "none")];
    let _operator = operator_with_environment(&cluster, &operator, &variables);
    ready(&cluster, &provider, "True");
    // A slow first read makes the provider Ready before the read is over.
    wait::until("a second page", || moto.front.lock().unwrap().requests.iter().any(|line| line.contains("&type=")));
    cluster.settled_writes();
    let front = moto.front.lock().unwrap();
    assert!(front.requests.iter().all(|request| request.starts_with("GET")), "{:?}", front.requests);
    assert_eq!(front.violations, [""; 0]);
}

/// Starts an operator on the ports of `stopped`. Its credential chain has no source but what `variables` give it.
fn operator_with_environment(cluster: &Cluster, stopped: &Operator, variables: &[(&str, &str)]) -> Process {
    let mut command = programs::moorline();
    command.env_clear().envs(variables.iter().copied());
    command.env("AWS_EC2_METADATA_DISABLED", "true").env("HOME", cluster.plane.folder());
    command.args(["operator", ONLY_DNS, "--kubeconfig"]).arg(cluster.account_kubeconfig("moorline-operator"));
    command.args([format!("--metrics-listen={}", stopped.metrics), format!("--dns-listen={}", stopped.dns)]);
    Process::start("operator", cluster.plane.folder(), &mut command)
}

fn only_the_alias_of_external_dns_is_adopted(cluster: &Cluster, moto: &Moto, provider: &str) {
    let record =
        "<TTL>60</TTL><ResourceRecords><ResourceRecord><Value>203.0.113.2</Value></ResourceRecord></ResourceRecords>";
    moto.upsert("theirs.example.com", "A", "203.0.113.1");
    moto.upsert_fields(
        "weighted.example.com",
        "A",
        &format!("<SetIdentifier>x</SetIdentifier><Weight>1</Weight>{record}"),
    );
    let foreign_records = moto.records();
    let alias = "<HostedZoneId>Z1</HostedZoneId><DNSName>lb.example.net.</DNSName><EvaluateTargetHealth>true</EvaluateTargetHealth>";
    moto.upsert_fields("old.example.com", "A", &format!("<AliasTarget>{alias}</AliasTarget>"));
    moto.upsert("cname-old.example.com", "TXT", "\"heritage=external-dns,external-dns/owner=legacy\"");
    edit(cluster, provider, json!({"adopt": {"owners": ["legacy"]}}));
    ready(cluster, provider, "True");

    let names = ["theirs.example.com", "weighted.example.com", "old.example.com", "*.apps.example.com"];
    let path = bind(cluster, "few", pointing(&names, &["lb.example.net"]));
    ready(cluster, &path, "False");
    assert_eq!(problems(cluster, &path), ["theirs.example.com Conflict", "weighted.example.com Conflict"]);
    assert_eq!(moto.values("old.example.com", "A"), ["lb.example.net."], "an alias stays an alias");
    assert_eq!(moto.values("\\052.apps.example.com", "CNAME"), ["lb.example.net"]);
    // Editing the provider empties its cache, so the wildcard must be recognised when it is read back.
    edit(cluster, provider, json!({"adopt": null}));
    remove(cluster, &path);
    assert_eq!(moto.records(), foreign_records);
}

/// Returns the path of the binding with the large set.
fn many_names_and_a_large_set_fit_the_limits(cluster: &Cluster, moto: &Moto) -> String {
    let names: Vec<_> = (0..250).map(|n| format!("name-{n}.example.com")).collect();
    let targets = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"];
    ready(cluster, &bind(cluster, "many", json!({"names": names, "source": {"targets": targets}})), "True");
    assert_eq!(moto.records().iter().filter(|line| line.starts_with("name-")).count(), 1000);

    let addresses = |last: u16| -> Vec<_> {
        let both = |n: u16| {
            [
                format!("198.{last}.{}.{}", 100 + n / 100, 100 + n % 100),
                format!("2001:db80:aaaa:bbbb:cccc:dddd:{}:{}", 1000 + n, 1000 + last),
            ]
        };
        (0..450).flat_map(both).collect()
    };
    let spec = json!({"names": ["large.example.com"], "maxAddresses": 2000, "source": {"targets": addresses(100)}});
    let path = bind(cluster, "large", spec);
    assert!(ready(cluster, &path, "True/Capped").contains("240"));
    edit(cluster, &path, json!({"source": {"targets": addresses(101)}}));
    ready(cluster, &path, "True/Capped");
    assert_eq!(moto.values("large.example.com", "A").iter().filter(|value| value.starts_with("198.101.")).count(), 240);
    path
}

fn refusals_are_waited_out_or_explained(cluster: &Cluster, moto: &Moto, provider: &str, binding: &str) {
    let throttled = [(400, "Throttling", "Rate exceeded"), (400, "PriorRequestNotComplete", "")];
    let earlier = {
        let mut front = moto.front.lock().unwrap();
        front.refusals.extend(throttled);
        front.requests.len()
    };
    edit(cluster, binding, json!({"source": {"targets": ["192.0.2.9"]}}));
    ready(cluster, binding, "True");
    assert_eq!(moto.values("large.example.com", "A"), ["192.0.2.9"]);
    // The first two requests were throttled, and a periodic check may be among them. One write got through after them.
    let requests = moto.front.lock().unwrap().requests[earlier..].to_vec();
    assert_eq!(requests[throttled.len()..].iter().filter(|line| line.starts_with("POST")).count(), 1, "{requests:?}");

    for (ttl, refusal, reason) in [
        (61, (403, "SignatureDoesNotMatch", "Signature expired: 20200101T000000Z is now earlier than"), "ClockSkew"),
        (62, (403, "InvalidClientTokenId", "The security token is invalid."), "Unauthorized"),
    ] {
        moto.front.lock().unwrap().refusals.extend([refusal; 1000]);
        edit(cluster, binding, json!({"ttl": ttl}));
        ready(cluster, provider, &format!("False/{reason}"));
        moto.front.lock().unwrap().refusals.clear();
        ready(cluster, binding, "True");
        ready(cluster, provider, "True");
    }
}

#[test]
fn a_host_name_becomes_an_alias_at_the_apex_or_on_request() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (&Cluster::start(), Moto::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    moto.upsert("example.com", "TXT", "\"v=spf1 -all\"");
    let provider = provide(cluster, "aws", moto.spec(cluster));
    let balancer = "web-1.eu-west-1.elb.amazonaws.com";
    let path = bind(cluster, "web", pointing(&["example.com", "www.example.com"], &[balancer]));
    ready(cluster, &path, "True");
    let types = |name| {
        ["A", "AAAA", "CNAME"]
            .into_iter()
            .filter(|type_| moto.values(name, type_).concat().contains(balancer))
            .collect::<Vec<_>>()
    };
    assert_eq!((types("example.com"), types("www.example.com")), (vec!["A", "AAAA"], vec!["CNAME"]));
    edit(cluster, &provider, json!({"route53": {"preferAlias": true}}));
    wait::until_eq("www", || types("www.example.com"), ["A", "AAAA"]);
    assert_eq!(super::plan(cluster, "aws"), [""; 0]);

    edit(cluster, &path, json!({"source": {"targets": ["lb.example.net"]}}));
    ready_saying(cluster, &path, "False/InvalidName", "needs an alias record");
    assert_eq!(
        (types("example.com").len(), moto.values("www.example.com", "CNAME")),
        (2, vec!["lb.example.net".into()])
    );
    remove(cluster, &path);
    assert_eq!(moto.records(), ["example.com TXT v=spf1 -all"]);
}

#[test]
fn a_refusal_of_every_name_costs_few_requests() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (&Cluster::start(), Moto::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    moto.front.lock().unwrap().is_read_only = true;
    ready(cluster, &provide(cluster, "aws", moto.spec(cluster)), "True");
    let names: Vec<_> = (0..200).map(|n| format!("name-{n}.example.com")).collect();
    let path = bind(cluster, "many", json!({"names": names, "source": {"targets": ["192.0.2.1"]}}));
    ready_saying(cluster, &path, "False/ProviderError", "199 more");
    let requests = std::mem::take(&mut moto.front.lock().unwrap().requests).len();
    assert!(requests < names.len(), "{requests} requests");
    moto.front.lock().unwrap().is_read_only = false;
    ready(cluster, &path, "True");
}

#[test]
fn valid_credentials_outlast_a_failure_of_their_source() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (&Cluster::start(), Moto::start());
    let mut stopped = Operator::start(cluster, &[ONLY_DNS]);
    stopped.process.stop();
    let [config, source] = ["aws-config", "aws-credentials"].map(|file| cluster.plane.folder().join(file));
    fs::write(&config, format!("[default]\ncredential_process = /bin/cat {}\n", source.display())).unwrap();
    let credentials =
        json!({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": "none", "Expiration": "2999-01-01T00:00:00Z"});
    fs::write(&source, credentials.to_string()).unwrap();
    let variables = [("AWS_CONFIG_FILE", config.to_str().unwrap()), ("PATH", "/usr/bin:/bin")];
    let _operator = operator_with_environment(cluster, &stopped, &variables);
    let mut spec = moto.spec(cluster);
    json_patch::merge(&mut spec, &json!({"route53": {"credentialsSecretRef": null}}));
    let provider = provide(cluster, "aws", spec);
    ready(cluster, &provider, "True");

    fs::remove_file(&source).unwrap();
    let binding = bind(cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    ready(cluster, &binding, "True");

    // Credentials that AWS has refused are not used again, so the source's failure now shows.
    moto.front.lock().unwrap().refusals.push_back((403, "ExpiredToken", "The security token is expired."));
    edit(cluster, &binding, json!({"source": {"targets": ["192.0.2.2"]}}));
    ready_saying(cluster, &provider, "False/Unauthorized", "gave no AWS credentials");
    fs::write(&source, credentials.to_string()).unwrap();
    ready(cluster, &binding, "True");
    assert_eq!(moto.values("web.example.com", "A"), ["192.0.2.2"]);
}
