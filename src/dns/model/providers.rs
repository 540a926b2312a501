//! Which provider a name goes to, and whether its binding may have it.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::jiff::Timestamp;

use super::seniority;
use crate::{
    api::{BuiltinProvider, DnsProviderSpec, reasons::dns::DnsReason},
    dns::{address::ServerAddress, name, name::Name, records::ProviderError},
    k8s::{
        selector::{Labels, Selector},
        view,
    },
};

/// Stands for the built-in server's own zone, which needs no DnsProvider. No object can have this name.
pub const DEFAULT_PROVIDER: &str = "(built-in)";
/// No binding may use a label that starts so, since the markers do.
pub const MARKER_LABEL: &str = "_moorline";
/// Each refused name has a copy of the message.
const MAX_LISTED_PATTERN_BYTES: usize = 400;

/// A DnsProvider whose spec can be used.
#[derive(Debug)]
pub struct Provider {
    pub name: Arc<str>,
    pub spec: DnsProviderSpec,
    pub zones: Vec<Name>,
    /// Those that earlier versions of the spec had. They may still hold records of ours.
    pub former_zones: Vec<Name>,
    /// An entry that was left out, as a message. The rest stays in force, so that a typo withdraws little.
    pub flaw: Option<String>,
    pub deleting: bool,
    pub nameservers: Vec<Name>,
    pub secondaries: Vec<ServerAddress>,
    pub created: Timestamp,
    pub uid: String,
    namespaces: Selector,
    patterns: Option<Vec<String>>,
}

impl Provider {
    /// The error is a message for the `Ready` condition.
    pub fn of(object: &view::DnsProvider) -> Result<Self, String> {
        let provider = Self::new(object.meta.key.name.clone(), object.spec.clone()?)?;
        Ok(Self {
            deleting: object.meta.deleting,
            created: seniority::first_created(&object.meta),
            uid: object.meta.uid.clone(),
            ..provider
        })
    }

    /// Its names in a misspelt zone look unwanted, so nothing outside is changed until it is mended.
    pub fn check_usable(&self) -> Result<(), ProviderError> {
        self.flaw
            .as_ref()
            .filter(|_| !self.deleting)
            .map_or(Ok(()), |flaw| Err(ProviderError::new(DnsReason::Invalid, flaw)))
    }

    fn new(name: Arc<str>, spec: DnsProviderSpec) -> Result<Self, String> {
        let (builtin, mut flaw) = (spec.builtin.clone().unwrap_or_default(), None);
        let patterns = spec.allowed_names.as_ref();
        Ok(Self {
            name,
            zones: usable("zones", &spec.zones, Name::host, &mut flaw),
            former_zones: Vec::new(),
            deleting: false,
            nameservers: usable("nameservers", &builtin.nameservers, Name::host, &mut flaw),
            secondaries: usable("notify", &builtin.notify, ServerAddress::parse, &mut flaw),
            created: Timestamp::MAX,
            uid: String::new(),
            namespaces: Selector::new(Some(&spec.namespace_selector))?,
            patterns: patterns.map(|texts| usable("allowedNames", texts, name::normalized, &mut flaw)),
            flaw,
            spec,
        })
    }

    /// Whether both come from the same version of one object.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.spec, self.deleting, self.created, &self.uid) == (&other.spec, other.deleting, other.created, &other.uid)
    }

    pub fn is_builtin(&self) -> bool {
        self.spec.builtin.is_some()
    }

    /// The most addresses per name and family that one atomic change can carry.
    pub fn address_limit(&self) -> u32 {
        // Two families, each deleted and made again, must fit into a request of 1,000 values.
        if self.spec.route53.is_some() { 240 } else { u32::MAX }
    }

    pub fn admit(&self, name: &Name, namespace: &str, labels: &Labels) -> Result<(), ProviderError> {
        let refuse = |cause: String| Err(ProviderError::new(DnsReason::NotAllowed, cause));
        let provider = &self.name;
        if !self.namespaces.matches(labels) {
            return refuse(format!(
                "DnsProvider {provider} does not serve the namespace {namespace}. Widen its namespaceSelector."
            ));
        }
        if name.split('.').any(|label| label.starts_with(MARKER_LABEL)) {
            return refuse(format!("Labels that start with {MARKER_LABEL} are kept for markers. Choose another name."));
        }
        let allowed = self.patterns.as_ref().map_or(!name.starts_with('_'), |patterns| {
            patterns.iter().any(|pattern| matches(&pattern.replace("{namespace}", namespace), name))
        });
        if !allowed {
            return refuse(format!(
                "DnsProvider {provider} does not allow this name. It allows {}. Choose such a name, or have this one \
                 added to allowedNames.",
                self.allowed_in(namespace)
            ));
        }
        Ok(())
    }

    /// For a tenant, who cannot read the DnsProvider.
    fn allowed_in(&self, namespace: &str) -> String {
        let Some(patterns) = &self.patterns else { return "names that do not start with _".into() };
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for pattern in patterns {
            if bytes > MAX_LISTED_PATTERN_BYTES {
                return format!("{} and {} more patterns", listed.join(", "), patterns.len() - listed.len());
            }
            listed.push(pattern.replace("{namespace}", namespace));
            bytes += pattern.len() + namespace.len();
        }
        if listed.is_empty() { "no names".into() } else { listed.join(", ") }
    }
}

fn usable<T>(field: &str, texts: &[String], parse: fn(&str) -> Result<T, String>, flaw: &mut Option<String>) -> Vec<T> {
    let parsed = |text: &String| {
        let mut note = |fault| *flaw = Some(format!("{text:?} in {field} cannot be used: {fault}. Mend it."));
        parse(text).map_err(&mut note).ok()
    };
    texts.iter().filter_map(parsed).collect()
}

pub fn type_name(spec: &DnsProviderSpec) -> &'static str {
    match spec {
        DnsProviderSpec { rfc2136: Some(_), .. } => "rfc2136",
        DnsProviderSpec { consul: Some(_), .. } => "consul",
        DnsProviderSpec { route53: Some(_), .. } => "route53",
        DnsProviderSpec { dns_endpoint: Some(_), .. } => "dnsEndpoint",
        _ => "builtin",
    }
}

/// A first label of `*` stands for one or more labels. Any other `*` stands for a part of one label.
fn matches(pattern: &str, name: &str) -> bool {
    // Names such as _acme-challenge carry authority, so no pattern grants them by accident.
    if name.starts_with('_') && !pattern.starts_with('_') {
        return false;
    }
    let whole = |pattern: &str, name: &str| {
        pattern.split('.').count() == name.split('.').count()
            && pattern.split('.').zip(name.split('.')).all(|(pattern, label)| matches_label(pattern, label))
    };
    match pattern.strip_prefix("*.") {
        Some(rest) => name::lineage(name).skip(1).any(|parent| whole(rest, parent)),
        None => pattern == "*" || whole(pattern, name),
    }
}

fn matches_label(pattern: &str, label: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == label };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label.strip_prefix(first).and_then(|label| label.strip_suffix(last));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[derive(Default)]
pub struct Providers(BTreeMap<Arc<str>, Arc<Provider>>);

impl Providers {
    pub fn get(&self, name: &str) -> Option<&Arc<Provider>> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Provider>> {
        self.0.values()
    }

    /// Returns whether that changed anything. One that cannot be used keeps its last good spec.
    pub fn set(&mut self, name: &Arc<str>, object: Option<&view::DnsProvider>) -> bool {
        match object.map(Provider::of) {
            Some(Ok(provider)) => self.insert(provider),
            Some(Err(_)) if object.is_some_and(|object| !object.meta.deleting) => false,
            _ => self.0.remove(name).is_some(),
        }
    }

    pub fn set_default_zone(&mut self, zone: &str) -> bool {
        let builtin = Some(BuiltinProvider::default());
        let spec = DnsProviderSpec { zones: vec![zone.into()], builtin, ..DnsProviderSpec::default() };
        Provider::new(DEFAULT_PROVIDER.into(), spec).is_ok_and(|provider| self.insert(provider))
    }

    fn insert(&mut self, mut provider: Provider) -> bool {
        if let Some(known) = self.get(&provider.name) {
            if known.is_same(&provider) {
                return false;
            }
            let earlier = known.zones.iter().chain(&known.former_zones);
            provider.former_zones = earlier.filter(|zone| !provider.zones.contains(zone)).cloned().collect();
        }
        self.0.insert(provider.name.clone(), Arc::new(provider));
        true
    }

    /// The provider with the longest zone that holds `name`. Of equals, one that stays, and then the oldest.
    /// One in dry run comes last, or making it would take names away from a provider that serves them.
    fn best(&self, name: &Name, eligible: impl Fn(&Provider) -> bool) -> Option<&Arc<Provider>> {
        let holding = self.iter().filter(|p| eligible(p)).filter_map(|p| Some((name.zone_among(&p.zones)?, p)));
        let best = holding.min_by_key(|(zone, p)| (p.spec.dry_run, usize::MAX - zone.len(), p.deleting, p.created));
        best.map(|(_, provider)| provider)
    }

    /// Whether another provider has one of its zones, so that their ages matter.
    pub fn shares_a_zone(&self, name: &str) -> bool {
        let zones = self.get(name).map_or(&[][..], |provider| &provider.zones);
        let mut others = self.iter().filter(|other| ![name, DEFAULT_PROVIDER].contains(&&*other.name));
        others.any(|other| other.zones.iter().any(|zone| zones.contains(zone)))
    }

    /// The provider for which the built-in server answers at `name`.
    pub fn serving(&self, name: &Name) -> Option<&Arc<Provider>> {
        self.best(name, |provider| provider.is_builtin() && !provider.spec.dry_run)
    }

    pub fn route(&self, name: &Name, asked: Option<&str>) -> Result<&Arc<Provider>, ProviderError> {
        let none = |message: String| ProviderError::new(DnsReason::NoProvider, message);
        let Some(asked) = asked.map(str::trim).filter(|asked| !asked.is_empty()) else {
            return self
                .best(name, |_| true)
                .ok_or_else(|| none("No DnsProvider has a zone for this name. Add one, or mend the name.".into()));
        };
        let provider = self.get(asked).ok_or_else(|| {
            none(format!("DnsProvider {asked} does not exist or is invalid. Make it, or mend spec.provider."))
        })?;
        if name.zone_among(&provider.zones).is_none() {
            return Err(none(format!(
                "DnsProvider {asked} has no zone for this name. Add the zone, or mend the name."
            )));
        }
        match self.serving(name).filter(|_| provider.is_builtin() && !provider.spec.dry_run) {
            Some(other) if other.name != provider.name => {
                Err(none(format!("The built-in server answers for this name from {}. Use that provider.", other.name)))
            }
            _ => Ok(provider),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_star_takes_any_text_but_no_other_namespace(
            pattern in "[ab*]{1,6}",
            filling in "[ab]{1,3}",
            namespace in "[ab]{1,2}",
        ) {
            let name = format!("{}.{namespace}.test", pattern.replace('*', &filling));
            prop_assert_eq!(matches(&format!("{pattern}.a.test"), &name), namespace == "a");
        }
    }

    #[test]
    fn patterns_match_whole_labels() {
        for (pattern, name, expected) in [
            ("*.shop.example.com", "a.shop.example.com", true),
            ("*.shop.example.com", "a.b.shop.example.com", true),
            ("*.shop.example.com", "*.shop.example.com", true),
            ("*.shop.example.com", "shop.example.com", false),
            ("*.shop.example.com", "a.workshop.example.com", false),
            ("*.shop.example.com", "_acme-challenge.shop.example.com", false),
            ("_*.example.com", "_x.example.com", true),
            ("web-*.example.com", "web-1.example.com", true),
            ("web-*.example.com", "web-1.other.example.com", false),
            ("a*b*a.example.com", "aba.example.com", true),
            ("ab*ba.example.com", "aba.example.com", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
