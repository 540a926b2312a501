//! The DnsBindings that one object asks for.

use std::collections::BTreeSet;

use crate::{
    api::{DnsBindingSpec, DnsSource, WhenNoneReady, reasons::dns::DnsReason},
    dns::{name::Name, records::Value},
};

// The limits of the DnsBinding's schema.
pub const MAX_NAMES: usize = 256;
pub const MAX_TARGETS: usize = 2000;

#[derive(Debug, Default)]
pub struct DesiredBindings {
    pub bindings: Vec<DesiredBinding>,
    pub warnings: Vec<(DnsReason, String)>,
    /// Something that the object refers to is missing, perhaps because it has not been restored yet.
    pub is_incomplete: bool,
}

#[derive(Debug)]
pub struct DesiredBinding {
    /// Says which annotation, Gateway or provider the binding is for.
    pub role: String,
    /// `None` leaves an existing binding as it is, so that a typo withdraws no name.
    pub spec: Option<DnsBindingSpec>,
    /// Those of the spec's names that the binding keeps if it has them, but must not gain.
    pub unconfirmed: Vec<String>,
}

/// `Ok(None)` while there is nothing to point at. The error is a warning for the user.
pub type SourceResult = Result<Option<DnsSource>, String>;

impl DesiredBindings {
    /// Warns of something that cannot be used.
    pub(super) fn warn(&mut self, note: String) {
        self.warnings.push((DnsReason::BadAnnotation, note));
    }

    /// Warns of something that the replaced tool would apply, and Moorline does not.
    pub(super) fn ignore(&mut self, note: String) {
        self.warnings.push((DnsReason::IgnoredAnnotation, note));
    }

    pub(super) fn push(&mut self, role: &str, spec: Option<DnsBindingSpec>) -> &mut DesiredBinding {
        self.bindings.push_mut(DesiredBinding { role: role.into(), spec, unconfirmed: Vec::new() })
    }

    /// Adds a binding if there is any name, and a warning for each thing that is wrong. `spec_for` gives the spec
    /// without its names. Returns the binding if it has a spec.
    pub(super) fn add<'a>(
        &mut self,
        role: &str,
        texts: impl IntoIterator<Item = &'a str>,
        source: SourceResult,
        spec_for: impl FnOnce(DnsSource) -> DnsBindingSpec,
    ) -> Option<&mut DesiredBinding> {
        let mut texts = texts.into_iter().peekable();
        texts.peek()?;
        let mut names = BTreeSet::new();
        for text in texts {
            match Name::parse(text) {
                Ok(name) => drop(names.insert(name.to_string())),
                Err(error) => self.warn(format!("{text:?} is not a DNS name: {error}. Fix the annotation.")),
            }
        }
        let mut spec = None;
        match source {
            Ok(None) => {
                self.is_incomplete = true;
                return None;
            }
            Ok(Some(_)) if names.is_empty() => {}
            Ok(Some(_)) if names.len() > MAX_NAMES => {
                self.warn(format!("The object asks for over {MAX_NAMES} names. Split it."));
            }
            Ok(Some(source)) => spec = Some(DnsBindingSpec { names: names.into_iter().collect(), ..spec_for(source) }),
            Err(warning) => self.warn(warning),
        }
        Some(self.push(role, spec)).filter(|binding| binding.spec.is_some())
    }
}

/// A spec with no names. It is shared because kops and external-dns both join the addresses of all objects that ask
/// for one name.
pub fn shared_spec(ttl: u32, source: DnsSource) -> DnsBindingSpec {
    DnsBindingSpec {
        names: Vec::new(),
        provider: None,
        skip_providers: Vec::new(),
        ttl,
        source,
        when_none_ready: WhenNoneReady::default(),
        max_addresses: 100,
        tags: Vec::new(),
        suspend: false,
        shared: true,
        share_group: String::new(),
        shared_across_clusters: false,
        consul: None,
        route53: None,
        cloudflare: None,
    }
}

/// `None` if there are no values.
pub fn targets_source(values: &[Value]) -> Option<DnsSource> {
    let targets = values.iter().take(MAX_TARGETS).map(ToString::to_string).collect();
    (!values.is_empty()).then(|| DnsSource { targets: Some(targets), ..DnsSource::default() })
}
