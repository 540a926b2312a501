//! Chooses the DNS names to check, and resolves those of external providers from this machine.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    hops::{Hop, Step},
    pods::{OwnService, Pods},
    probe::{Probe, dns},
    survey::Survey,
};
use crate::{
    api::{DnsBinding, DnsSource, PublishedRecord},
    controller::conditions::{self, READY},
    dns::model::providers::DEFAULT_PROVIDER,
    k8s::{error::ApiError, kind, request::ApiRequest, view},
    util::{
        defaults::with_defaults,
        finding::{Findings, Level},
    },
};

const NAMES_PER_PROVIDER: usize = 3;
/// They share one pod's termination message.
const MAX_BUILTIN_NAMES: usize = 12;
/// More values than this may not fit into one datagram, or into a binding's status.
const MAX_VALUES: u32 = 16;
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Record {
    pub provider: String,
    pub is_builtin: bool,
    published: PublishedRecord,
}

impl Record {
    pub fn probe(&self, server: SocketAddr) -> Probe {
        let PublishedRecord { name, type_, values, .. } = self.published.clone();
        Probe::Resolve { server, name: name.replace('*', "moorline-check"), type_, values }
    }
}

fn is_builtin(survey: &Survey, provider: &str) -> bool {
    let mut named = survey.providers.iter().filter(|each| *each.meta.key.name == *provider);
    provider == DEFAULT_PROVIDER || named.any(|each| each.spec.as_ref().is_ok_and(|spec| spec.builtin.is_some()))
}

/// A proxied record, an alias and a flattened CNAME answer with addresses that only the provider knows, so any will do.
fn as_resolvers_see_it(survey: &Survey, binding: &view::DnsBinding, record: &PublishedRecord) -> PublishedRecord {
    let provider = survey.providers.iter().find(|provider| *provider.meta.key.name == *record.provider);
    let (Some(Ok(provider)), Ok(binding)) = (provider.map(|provider| &provider.spec), &binding.spec) else {
        return record.clone();
    };
    let is_proxied = provider
        .cloudflare
        .as_ref()
        .is_some_and(|zone| binding.cloudflare.as_ref().map_or(zone.proxied, |own| own.proxied));
    let may_be_flattened = record.type_ == "CNAME" && (provider.cloudflare.is_some() || provider.route53.is_some());
    if is_proxied || may_be_flattened {
        PublishedRecord { type_: "A".into(), values: Vec::new(), ..record.clone() }
    } else {
        record.clone()
    }
}

/// Takes a few of each provider's records at random.
pub fn sample(survey: &Survey, findings: &mut Findings) -> Vec<Record> {
    let ready = survey.bindings.iter().filter(|binding| conditions::is_true(&binding.status.conditions, READY));
    let is_checkable = |record: &&PublishedRecord| {
        ["A", "AAAA", "CNAME"].contains(&&*record.type_) && (1..=MAX_VALUES).contains(&record.count)
    };
    let mut by_provider: BTreeMap<&str, Vec<(&view::DnsBinding, &PublishedRecord)>> = BTreeMap::new();
    for binding in ready {
        for record in binding.status.records.iter().filter(is_checkable) {
            by_provider.entry(&record.provider).or_default().push((binding, record));
        }
    }
    for provider in &survey.providers {
        let name = &*provider.meta.key.name;
        match conditions::find(&provider.status.conditions, READY) {
            Some(ready) if ready.status == "False" => {
                findings.add(
                    Level::Failure,
                    Hop::Names.into(),
                    format!("The provider {name} is not ready. {}", ready.message),
                );
            }
            _ if !by_provider.contains_key(name) => {
                findings.add(
                    Level::Skipped,
                    Hop::Names.into(),
                    format!("The provider {name} has no address or CNAME to check."),
                );
            }
            _ => {}
        }
    }
    let (mut records, mut builtin_left) = (Vec::new(), MAX_BUILTIN_NAMES);
    for (provider, all) in by_provider {
        let is_builtin = is_builtin(survey, provider);
        let count = if is_builtin { NAMES_PER_PROVIDER.min(builtin_left) } else { NAMES_PER_PROVIDER };
        let chosen = fastrand::choose_multiple(all, count);
        builtin_left -= if is_builtin { chosen.len() } else { 0 };
        records.extend(chosen.into_iter().map(|(binding, record)| Record {
            provider: provider.into(),
            is_builtin,
            published: as_resolvers_see_it(survey, binding, record),
        }));
    }
    records
}

#[derive(Serialize)]
struct NewSpec {
    names: [String; 1],
    source: DnsSource,
}

/// Binds a new name in the built-in zone, so that even a new cluster has one to check.
pub async fn publish_own(
    pods: &Pods<'_>,
    survey: &Survey,
    service: &OwnService,
    findings: &mut Findings,
) -> Result<Vec<Record>, ApiError> {
    let zone = survey.config.as_ref().and_then(|config| config.status.effective.as_ref()?.dns.as_ref()?.zone.as_ref());
    let Some(zone) = zone.filter(|_| survey.builtin_dns.is_some()) else { return Ok(Vec::new()) };
    let targets = Some(service.addresses.iter().map(ToString::to_string).collect());
    let (names, source) = ([format!("{}.{zone}", service.key.name)], DnsSource { targets, ..DnsSource::default() });
    let metadata = ObjectMeta { name: Some(service.key.name.to_string()), ..pods.metadata() };
    let binding = DnsBinding { metadata, spec: with_defaults(NewSpec { names, source })?, status: None };
    pods.cluster.call(ApiRequest::create(&kind::DNS_BINDING, service.key.namespace(), &binding)?).await?;

    let deadline = Instant::now() + PUBLISH_TIMEOUT;
    loop {
        let binding = pods.cluster.get::<view::DnsBinding>(&kind::DNS_BINDING, &service.key).await?;
        let status = binding.map(|binding| binding.status).unwrap_or_default();
        let (level, message) = match conditions::find(&status.conditions, READY) {
            Some(ready) if ready.status == "True" => {
                let record = |published: PublishedRecord| Record {
                    provider: published.provider.clone(),
                    is_builtin: true,
                    published,
                };
                // An external provider may have taken over the zone.
                let builtin = status.records.into_iter().filter(|record| is_builtin(survey, &record.provider));
                return Ok(builtin.map(record).collect());
            }
            // An administrator may have restricted the zone.
            Some(ready) if !status.problems.is_empty() => {
                (Level::Skipped, format!("No new name was published. {}", ready.message))
            }
            _ if Instant::now() > deadline => {
                (Level::Failure, "The operator does not publish a new name. Run `moorline status`.".into())
            }
            _ => {
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        findings.add(level, Hop::Names.into(), message);
        return Ok(Vec::new());
    }
}

/// Each outcome's text is empty if the name resolves.
pub async fn resolve_external(records: &[Record], resolver: Option<SocketAddr>) -> Vec<(Step, String)> {
    let server = resolver.unwrap_or_else(dns::system_resolver);
    let resolve = async |record: &Record| {
        let step = Step {
            hop: Hop::Names,
            from: format!("the resolver {server}"),
            to: record.provider.clone(),
            probe: record.probe(server),
        };
        let error = step.probe.run().await.err().unwrap_or_default();
        (step, error)
    };
    futures::future::join_all(records.iter().map(resolve)).await
}
