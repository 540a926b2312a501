//! Fits one name's records to what its provider allows and can store. That may give further names: SRV names in a
//! zone, or one service for each port in Consul.

use std::{collections::BTreeMap, fmt::Display};

use super::{
    Model, ProviderConfig,
    resolve::{MAX_CONSUL_INSTANCES, too_many_names},
    routing::check_allowed,
    source::Source,
};
use crate::{
    api::{DnsBindingSpec, SrvNames, reasons::dns::DnsReason},
    dns::{
        name::{self, Name},
        providers::check_consul_meta,
        records::{ProviderError, Records, Type, Value},
    },
};

pub struct Shaper<'a> {
    pub model: &'a Model,
    pub namespace: &'a str,
    pub spec: &'a DnsBindingSpec,
    pub source: &'a Source<'a>,
    pub provider: &'a ProviderConfig,
}

type Names = Result<Vec<(Name, Records)>, ProviderError>;

pub fn invalid_name(cause: impl Display) -> ProviderError {
    ProviderError::new(DnsReason::InvalidName, format!("This is not a usable DNS name: {cause}. Fix the name."))
}

fn invalid(message: impl Into<String>) -> ProviderError {
    ProviderError::new(DnsReason::Invalid, message)
}

impl Shaper<'_> {
    pub fn names(&self, name: &Name, records: Records) -> Names {
        if self.provider.spec.consul.is_some() {
            self.consul_services(name, records)
        } else {
            self.zone_names(name, records)
        }
    }

    /// Drops the values whose type is not allowed. Returns the problem to report, which is none for a source that
    /// follows addresses and still has those of the other family.
    pub fn keep_allowed_types(&self, records: &mut Records) -> Option<ProviderError> {
        let refused = records.sets().find_map(|(type_, _)| self.provider.admit_type(type_).err())?;
        records.values.retain(|value| self.provider.allows_type(value.type_()));
        (records.values.is_empty() || self.spec.source.records.is_some()).then_some(refused)
    }

    pub fn check_shareable(&self, records: &Records) -> Result<(), ProviderError> {
        if !self.spec.shared_across_clusters {
            return Ok(());
        }
        if !self.provider.has_conditional_writes() {
            let message = format!(
                "DnsProvider {} has no conditional writes, so two clusters could overwrite each other. Unset \
                 sharedAcrossClusters, or use an RFC 2136 or Route 53 provider.",
                self.provider.name
            );
            return Err(ProviderError::new(DnsReason::NotAllowed, message));
        }
        if matches!(records.values[..], [Value::Host(_)]) {
            return Err(invalid("A CNAME cannot be shared across clusters. Use a source that has addresses."));
        }
        Ok(())
    }

    /// The name itself, and the SRV names of a NodePort Service.
    fn zone_names(&self, name: &Name, records: Records) -> Names {
        let is_apex = self.provider.zones.contains(name);
        if let Some(Value::Host(host)) = records.values.first() {
            if host == name {
                return Err(invalid_name("it would be a CNAME for itself"));
            }
            if is_apex && !self.provider.takes_host_at_apex() {
                return Err(invalid_name("the apex of a zone cannot be a CNAME, so it needs addresses"));
            }
        }
        if records.is_delegation() {
            if is_apex || name.is_wildcard() {
                return Err(invalid_name("NS records can stand neither at the apex of a zone nor at a wildcard"));
            }
            if let Some(host) = records.values.iter().find(|host| name::is_in(&host.to_string(), name)) {
                return Err(invalid(format!("The name server {host} would need glue. Name one outside {name}.")));
            }
        }
        let mut names = self.srv_names(name, &records)?;
        names.push((name.clone(), records));
        Ok(names)
    }

    fn srv_names(&self, name: &Name, records: &Records) -> Names {
        let Some(service) = &self.spec.source.service else { return Ok(Vec::new()) };
        let naming = service.srv_names.unwrap_or_default();
        let is_wanted = naming != SrvNames::Omit && self.provider.allows_type(Type::Srv);
        if !is_wanted || self.source.node_group().is_none() || name.is_wildcard() {
            return Ok(Vec::new());
        }
        let mut values = BTreeMap::<Name, Vec<Value>>::new();
        for port in &self.source.ports {
            let label =
                if port.name.is_empty() || naming == SrvNames::Service { service.name.trim() } else { &port.name };
            let srv_name = Name::parse(&format!("_{label}._{}.{name}", port.protocol))
                .map_err(|error| invalid_name(format!("in the SRV name for the port {label}, {error}")))?;
            let srv = (!records.values.is_empty()).then(|| Value::node_port(port.number, name));
            values.entry(srv_name).or_default().extend(srv);
        }
        let with_options = |values| Records { options: records.options.clone(), ..Records::new(records.ttl, values) };
        Ok(values.into_iter().map(|(srv_name, values)| (srv_name, with_options(values))).collect())
    }

    /// One Consul service per port, unless the spec chooses a port.
    fn consul_services(&self, name: &Name, records: Records) -> Names {
        let Self { model, namespace, spec, source, provider } = *self;
        let zone = name.zone_among(&provider.zones).map_or("", |zone| zone);
        let Some((service, _)) = name.split_once('.').filter(|(service, rest)| *rest == zone && *service != "*") else {
            return Err(invalid_name(format!("in Consul a name is one label followed by {zone}")));
        };
        if records.values.iter().any(|value| !matches!(value, Value::Address(_) | Value::Host(_))) {
            return Err(invalid("Consul takes only addresses and host names. Remove the other records."));
        }
        for (key, value) in &records.options.consul_meta {
            check_consul_meta(key, value).map_err(invalid)?;
        }
        if spec.names.len() * source.ports.len() * records.values.len() > MAX_CONSUL_INSTANCES {
            return Err(too_many_names());
        }
        let with_port = |port| Records { port, ..records.clone() };
        if let Some(port) = self.chosen_port()? {
            return Ok(vec![(name.clone(), with_port(Some(port)))]);
        }
        if source.ports.len() < 2 {
            return Ok(vec![(name.clone(), with_port(source.ports.first().map(|port| port.number)))]);
        }
        let per_port = source.ports.iter().map(|port| {
            let suffix = if port.name.is_empty() { port.number.to_string() } else { port.name.clone() };
            let name = Name::parse(&format!("{service}-{suffix}.{zone}")).map_err(invalid_name)?;
            if let Err(error) = check_allowed(model, namespace, provider, &name) {
                let message = format!("The port {suffix} needs the name {name}. {}", error.message);
                return Err(ProviderError::new(error.reason, message));
            }
            Ok((name, with_port(Some(port.number))))
        });
        per_port.collect()
    }

    fn chosen_port(&self) -> Result<Option<u16>, ProviderError> {
        let chosen = self.spec.consul.as_ref().map_or("", |consul| consul.port.trim());
        if chosen.is_empty() {
            return Ok(None);
        }
        let by_name = || self.source.ports.iter().find(|port| port.name.eq_ignore_ascii_case(chosen));
        match chosen.parse().ok().or_else(|| Some(by_name()?.number)) {
            Some(port) => Ok(Some(port)),
            None => Err(invalid(format!("The source has no port named {chosen:?}. Fix consul.port."))),
        }
    }
}
