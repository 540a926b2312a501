//! Reads the annotations of kops' dns-controller and of external-dns.

use std::time::Duration;

use super::{
    desired::{DesiredBindings, SourceResult, shared_spec, targets_source},
    filter::SourceFilter,
};
use crate::{
    api::{self, CloudflareOptions, DnsBindingSpec, DnsSource, Route53Options},
    dns::{records::Value, views::parse_targets},
    k8s::selector::Annotations,
};

pub const KOPS_PREFIX: &str = "dns.alpha.kubernetes.io/";
/// external-dns uses the first prefix from 0.22 on. It wins if an object has both.
pub const EXTERNAL_DNS_PREFIXES: [&str; 2] = ["external-dns.kubernetes.io/", "external-dns.alpha.kubernetes.io/"];
pub const KOPS_TTL: u32 = 60;
const EXTERNAL_DNS_TTL: u32 = 300;

/// The entries of a list that is separated by commas or white space.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// Which of kops' two annotations: the one for internal addresses, or the one for external addresses.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Internal,
    External,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Internal, Self::External];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Internal => "internal",
            Self::External => "external",
        }
    }

    pub fn annotation(self) -> String {
        format!("{KOPS_PREFIX}{}", self.as_str())
    }

    /// A role is hashed into the name of its binding, so it must not change.
    pub fn role(self) -> &'static str {
        match self {
            Self::Internal => "kops-internal",
            Self::External => "kops-external",
        }
    }
}

/// Reads a truth value as Go programs do.
pub fn parse_bool(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// One object's external-dns annotations.
pub struct ExternalDns<'a> {
    annotations: &'a Annotations,
    /// The `sources` of the provider that the annotations are read for. With these, Moorline does what external-dns
    /// does even where that would change the records of a cluster that has been using Moorline without them.
    pub filter: Option<&'a SourceFilter>,
    pub ttl: u32,
}

impl<'a> ExternalDns<'a> {
    // Each of these annotations is also the role of its binding.
    pub const HOSTNAME: &'static str = "hostname";
    pub const INTERNAL_HOSTNAME: &'static str = "internal-hostname";

    /// `None` if the object is meant for another controller.
    pub fn read(
        annotations: &'a Annotations,
        filter: Option<&'a SourceFilter>,
        desired: &mut DesiredBindings,
    ) -> Option<Self> {
        let mut this = Self::unchecked(annotations, filter);
        if this.get("controller").is_some_and(|controller| controller != "dns-controller") {
            return None;
        }
        match this.get("ttl").map(parse_ttl) {
            None | Some(Ok(0)) => {}
            Some(Ok(ttl)) => this.ttl = ttl,
            Some(Err(warning)) => desired.warn(warning),
        }
        Some(this)
    }

    /// For an object that asks for no name itself, such as a Gateway.
    pub fn unchecked(annotations: &'a Annotations, filter: Option<&'a SourceFilter>) -> Self {
        Self { annotations, filter, ttl: EXTERNAL_DNS_TTL }
    }

    fn prefixes(&self) -> Vec<&'a str> {
        self.filter.and_then(|filter| filter.prefix.as_deref()).map_or(EXTERNAL_DNS_PREFIXES.into(), |own| vec![own])
    }

    /// `None` if the annotation is absent or blank. The `key` has no prefix.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let value = self.prefixes().into_iter().find_map(|prefix| self.annotations.get(&format!("{prefix}{key}")))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn names(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        split_list(self.get(key).unwrap_or_default())
    }

    /// The names of an Ingress or a route: its own `hosts` and those of `hostname`, or the half that `key` picks.
    pub fn hosts(&self, hosts: &'a [String], key: &str, desired: &mut DesiredBindings) -> Vec<&'a str> {
        let (own, annotated) = (hosts.iter().map(String::as_str), self.names(Self::HOSTNAME));
        match self.get(key).map(str::to_ascii_lowercase).as_deref() {
            Some("annotation-only") => return annotated.collect(),
            Some("defined-hosts-only") => return own.collect(),
            Some(other) => {
                desired.warn(format!("The {key} {other:?} is unknown. Write annotation-only or defined-hosts-only."))
            }
            None => {}
        }
        own.chain(annotated).collect()
    }

    /// The spec of a binding with this source, and with no names yet.
    pub fn spec(&self, source: DnsSource) -> DnsBindingSpec {
        let flag = |key| self.get(key).and_then(parse_bool);
        DnsBindingSpec {
            route53: self.filter.and(flag("alias")).map(|alias| Route53Options { alias }),
            cloudflare: flag("cloudflare-proxied").map(|proxied| CloudflareOptions { proxied }),
            ..shared_spec(self.ttl, source)
        }
    }

    /// Warns of each annotation that has no effect. `applied` lists the keys that the object's kind has of its own.
    pub fn warn_of_ignored(&self, applied: &[&str], desired: &mut DesiredBindings) {
        for (full_key, value) in self.annotations {
            let Some(key) = self.prefixes().into_iter().find_map(|prefix| full_key.strip_prefix(prefix)) else {
                continue;
            };
            let remedy = match key {
                _ if applied.contains(&key) => continue,
                "controller" | "ttl" => continue,
                "alias" | "endpoints-type" if self.filter.is_none() => {
                    "Set spec.sources in the DnsProvider to apply it."
                }
                "alias" | "cloudflare-proxied" if parse_bool(value).is_some() => continue,
                "alias" | "cloudflare-proxied" => "Write true or false.",
                _ => "Check with `moorline plan` that the records are right without it, and remove it.",
            };
            desired.ignore(format!("Moorline does not apply the annotation {full_key} here. {remedy}"));
        }
    }

    /// The `target` annotation overrides what an object would point at.
    pub fn target_or(&self, default: SourceResult) -> SourceResult {
        let Some(list) = self.get("target") else { return default };
        for text in split_list(list) {
            if let Err(error) = Value::target(text) {
                return Err(format!("The target {text:?} is neither an address nor a host name: {error}."));
            }
        }
        Ok(targets_source(&parse_targets(split_list(list).map(String::from))))
    }
}

/// Takes seconds or a duration.
fn parse_ttl(text: &str) -> Result<u32, String> {
    let as_duration = || Some(Duration::from(text.parse::<api::Duration>().ok()?).as_secs() as u32);
    match text.parse().ok().or_else(as_duration) {
        Some(seconds) if i32::try_from(seconds).is_ok() => Ok(seconds),
        _ => Err(format!("The ttl {text:?} is not understood, so {EXTERNAL_DNS_TTL} is used. Write 60 or 1m.")),
    }
}
