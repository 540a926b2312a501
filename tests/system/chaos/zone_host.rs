//! The external provider of the zone example.com, which others write to as well.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use support::{
    cluster::{Cluster, items, text},
    servers::{cloudflare::Cloudflare, moto::Moto, nameserver::Nameserver, webhook::Webhook},
};

use super::{
    Facts,
    churn::KEPT,
    observed,
    scenario::ZoneHostKind,
    stage::{EXTERNAL_ZONE, FOREIGN_RECORDS},
};

pub enum ZoneHost {
    Nameserver(Box<Nameserver>),
    Route53(Arc<Moto>),
    Cloudflare(Arc<Cloudflare>),
    Webhook(Arc<Webhook>),
}

pub type Reader = Box<dyn Fn() -> Result<Facts, String> + Send>;

impl ZoneHostKind {
    /// The programs that it needs.
    pub fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Bind => &["named"],
            Self::Knot => &["knotd"],
            Self::PowerDns => &["pdns_server"],
            Self::Route53 => &["moto_server"],
            Self::Cloudflare | Self::Webhook => &[],
        }
    }
}

impl ZoneHost {
    pub fn start(kind: ZoneHostKind) -> Self {
        let host = match kind {
            ZoneHostKind::Bind => Self::Nameserver(Nameserver::bind(true, "").into()),
            ZoneHostKind::Knot => Self::Nameserver(Nameserver::knot().into()),
            ZoneHostKind::PowerDns => Self::Nameserver(Nameserver::power_dns().into()),
            ZoneHostKind::Route53 => Self::Route53(Moto::start().into()),
            ZoneHostKind::Cloudflare => Self::Cloudflare(Cloudflare::start().into()),
            ZoneHostKind::Webhook => Self::Webhook(Webhook::start().into()),
        };
        for [label, type_, value] in FOREIGN_RECORDS {
            let name = format!("{label}.{EXTERNAL_ZONE}");
            let quoted = if type_ == "TXT" { format!("\"{value}\"") } else { value.into() };
            match &host {
                Self::Nameserver(server) => server.replace(&name, type_, Some(value)),
                Self::Route53(moto) => moto.upsert(&name, type_, &quoted),
                Self::Cloudflare(cloudflare) => cloudflare.replace(&name, type_, &quoted),
                Self::Webhook(webhook) => webhook.replace(&name, type_, value),
            }
        }
        host
    }

    pub fn spec(&self, cluster: &Cluster) -> Value {
        match self {
            Self::Nameserver(server) => server.spec(cluster),
            Self::Route53(moto) => moto.spec(cluster),
            Self::Cloudflare(cloudflare) => cloudflare.spec(cluster),
            Self::Webhook(webhook) => webhook.spec(),
        }
    }

    /// Whether a reader sees a name's change as a whole. moto applies a batch change by change, and a webhook takes
    /// two calls to replace addresses with a CNAME.
    pub fn has_atomic_changes(&self) -> bool {
        matches!(self, Self::Nameserver(_) | Self::Cloudflare(_))
    }

    pub fn reader(&self) -> Reader {
        let fact = |name: &str, type_: &str, value: &str| observed::record(EXTERNAL_ZONE, name, type_, value);
        match self {
            Self::Nameserver(server) => {
                let address = server.address;
                Box::new(move || observed::zone(address, EXTERNAL_ZONE))
            }
            Self::Route53(moto) => {
                let moto = moto.clone();
                let parse = move |line: &String| {
                    let (name, rest) = line.split_once(' ')?;
                    rest.split_once(' ').map(|(type_, value)| fact(name, type_, value))
                };
                Box::new(move || Ok(moto.records().iter().filter_map(parse).collect()))
            }
            Self::Cloudflare(cloudflare) => {
                let cloudflare = cloudflare.clone();
                let parse = move |each: &Value| fact(text(&each["name"]), text(&each["type"]), text(&each["content"]));
                Box::new(move || Ok(cloudflare.0.state().records.iter().map(parse).collect()))
            }
            Self::Webhook(webhook) => {
                let webhook = webhook.clone();
                Box::new(move || {
                    let mut facts = Facts::new();
                    for each in &webhook.0.state().endpoints {
                        let (name, type_) = (text(&each["dnsName"]), text(&each["recordType"]));
                        facts.extend(items(&each["targets"]).map(|target| fact(name, type_, text(target))));
                    }
                    Ok(facts)
                })
            }
        }
    }

    /// Kills a real server. A stand-in refuses requests instead, in the way that its original would.
    pub fn set_failing(&mut self, is_failing: bool) {
        match self {
            Self::Nameserver(server) if is_failing => {
                assert!(server.process.is_running(), "the name server has ended by itself");
                server.process.kill();
            }
            Self::Nameserver(server) => server.start_again(),
            Self::Route53(moto) => {
                let count = if is_failing { 1000 } else { 0 };
                moto.front.lock().unwrap().refusals = vec![(400, "Throttling", "Rate exceeded"); count].into();
            }
            Self::Cloudflare(cloudflare) => {
                cloudflare.0.state().blocked_until = is_failing.then(|| Instant::now() + Duration::from_secs(8));
            }
            Self::Webhook(webhook) => {
                let name = if is_failing { format!("{KEPT}0.{EXTERNAL_ZONE}") } else { String::new() };
                webhook.0.state().failing_name = name;
            }
        }
    }
}
