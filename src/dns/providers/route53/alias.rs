//! Decides whether a host name is published as a CNAME or as alias records.

use super::{Route53, hosted_zones};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::Name,
        providers::registry::{AliasTarget, NameRecords, RecordData, RecordSet, Wanted, plain_name},
        records::{ProviderError, Type, Value},
    },
};

impl Route53 {
    /// Replaces a wanted CNAME by alias records where those are called for.
    pub(super) fn make_alias(&self, name: &Name, held: &NameRecords, wanted: &mut Wanted) -> Result<(), ProviderError> {
        let records = &wanted.desired.records;
        let Some(Value::Host(host)) = records.values.first() else { return Ok(()) };
        let replaced = held.at(name).filter(|set| set.type_.is_address() || set.type_ == Type::Cname);
        let existing: Vec<_> = replaced.filter_map(|set| Some((set.type_, set.alias()?))).collect();
        let at_aws = hosted_zones::of(host);
        let is_needed = self.zones.contains(name) || records.options.route53_alias == Some(true);
        // An alias stays an alias, so that adopting it changes no answer.
        let is_preferred = records.options.route53_alias.is_none()
            && (!existing.is_empty() || (self.prefers_alias && at_aws.is_some()));
        if !is_needed && !is_preferred {
            return Ok(());
        }

        let unchanged = existing.iter().find(|(_, target)| plain_name(&target.dns_name) == **host);
        let in_own_zone = self.registry.apex.as_ref().is_some_and(|apex| host.is_in(apex)).then_some(&*self.zone_id);
        let target = match (unchanged, at_aws.or(in_own_zone)) {
            (Some((_, target)), _) => AliasTarget::clone(target),
            (None, Some(hosted_zone_id)) => AliasTarget {
                hosted_zone_id: hosted_zone_id.into(),
                dns_name: format!("{host}."),
                evaluate_target_health: hosted_zone_id != hosted_zones::CLOUDFRONT
                    && existing.first().is_none_or(|(_, target)| target.evaluate_target_health),
            },
            (None, None) if is_needed => {
                let message = format!(
                    "This name needs an alias record, but {host} is neither a known AWS service nor in the hosted \
                     zone. Point the name at one of those, or at addresses."
                );
                return Err(ProviderError::new(DnsReason::InvalidName, message));
            }
            (None, None) => return Ok(()),
        };
        let has_addresses = existing.iter().any(|(type_, _)| type_.is_address());
        let types = if unchanged.is_some() || (at_aws.is_some() && has_addresses) {
            existing.iter().map(|(type_, _)| *type_).collect()
        } else if at_aws.is_some() {
            vec![Type::A, Type::Aaaa]
        } else {
            // Route 53 refuses an alias to a record set that its zone lacks, and many names have no AAAA.
            vec![Type::A]
        };
        wanted.sets.retain(|set| set.type_ != Type::Cname);
        for type_ in types {
            let data = vec![RecordData::Alias(target.clone().into())];
            wanted.sets.push(RecordSet { name: name.to_string(), type_, ttl: 0, proxied: false, data });
        }
        Ok(())
    }
}
