//! The DnsBindings that one object asks for.

use std::collections::BTreeSet;

use crate::{
    api::{DnsBindingSpec, DnsSource, WhenNoneReady},
    dns::{name::Name, records::Value},
};

// The limits of the DnsBinding's schema.
const MAX_NAMES: usize = 256;
pub const MAX_TARGETS: usize = 2000;

#[derive(Debug, Default)]
pub struct DesiredBindings {
    /// Each binding's role and spec. The role says which annotation or provider the binding is for. A spec of `None`
    /// leaves an existing binding as it is, so that a typo withdraws no name.
    pub bindings: Vec<(String, Option<DnsBindingSpec>)>,
    pub warnings: Vec<String>,
}

/// `Ok(None)` while there is nothing to point at. The error is a warning for the user.
pub type SourceResult = Result<Option<DnsSource>, String>;

impl DesiredBindings {
    /// Adds a binding if there is any name, and a warning for each thing that is wrong.
    pub(super) fn add<'a>(&mut self, role: &str, texts: impl Iterator<Item = &'a str>, ttl: u32, source: SourceResult) {
        let mut texts = texts.peekable();
        if texts.peek().is_none() {
            return;
        }
        let mut names = BTreeSet::new();
        for text in texts {
            match Name::parse(text) {
                Ok(name) => drop(names.insert(name.to_string())),
                Err(error) => self.warnings.push(format!("{text:?} is not a DNS name: {error}. Fix the annotation.")),
            }
        }
        let mut spec = None;
        match source {
            Ok(None) => return,
            Ok(Some(_)) if names.is_empty() => {}
            Ok(Some(_)) if names.len() > MAX_NAMES => {
                self.warnings.push(format!("The object asks for over {MAX_NAMES} names. Split it."));
            }
            Ok(Some(source)) => spec = Some(shared_spec(names.into_iter().collect(), ttl, source)),
            Err(warning) => self.warnings.push(warning),
        }
        self.bindings.push((role.into(), spec));
    }
}

/// It is shared because kops and external-dns both join the addresses of all objects that ask for one name.
pub fn shared_spec(names: Vec<String>, ttl: u32, source: DnsSource) -> DnsBindingSpec {
    DnsBindingSpec {
        names,
        provider: None,
        ttl,
        source,
        when_none_ready: WhenNoneReady::default(),
        max_addresses: 100,
        tags: Vec::new(),
        suspend: false,
        shared: true,
    }
}

/// `None` if there are no values.
pub fn targets_source(values: &[Value]) -> Option<DnsSource> {
    let targets = values.iter().take(MAX_TARGETS).map(ToString::to_string).collect();
    (!values.is_empty()).then(|| DnsSource { targets: Some(targets), ..DnsSource::default() })
}
