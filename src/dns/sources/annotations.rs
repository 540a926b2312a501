//! Reads the annotations of kops' dns-controller and of external-dns.

use std::time::Duration;

use super::desired::{SourceResult, targets_source};
use crate::{
    api,
    dns::{records::Value, views::parse_targets},
    k8s::selector::Annotations,
};

pub const KOPS_PREFIX: &str = "dns.alpha.kubernetes.io/";
/// external-dns uses the first prefix from 0.22 on. It wins if an object has both.
pub const EXTERNAL_DNS_PREFIXES: [&str; 2] = ["external-dns.kubernetes.io/", "external-dns.alpha.kubernetes.io/"];
pub const KOPS_TTL: u32 = 60;
const EXTERNAL_DNS_TTL: u32 = 300;

pub fn is_dns_annotation(key: &str) -> bool {
    key.starts_with(KOPS_PREFIX) || EXTERNAL_DNS_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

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

/// One object's external-dns annotations.
pub struct ExternalDns<'a> {
    annotations: &'a Annotations,
    pub ttl: u32,
}

impl<'a> ExternalDns<'a> {
    // Each of these annotations is also the role of its binding.
    pub const HOSTNAME: &'static str = "hostname";
    pub const INTERNAL_HOSTNAME: &'static str = "internal-hostname";

    /// `None` if the object is meant for another controller.
    pub fn read(annotations: &'a Annotations, warnings: &mut Vec<String>) -> Option<Self> {
        let mut this = Self { annotations, ttl: EXTERNAL_DNS_TTL };
        if this.get("controller").is_some_and(|controller| controller != "dns-controller") {
            return None;
        }
        match this.get("ttl").map(parse_ttl) {
            None | Some(Ok(0)) => {}
            Some(Ok(ttl)) => this.ttl = ttl,
            Some(Err(warning)) => warnings.push(warning),
        }
        Some(this)
    }

    /// `None` if the annotation is absent or blank. The `key` has no prefix.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let value = EXTERNAL_DNS_PREFIXES.iter().find_map(|prefix| self.annotations.get(&format!("{prefix}{key}")))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn names(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        split_list(self.get(key).unwrap_or_default())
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
