//! Decides whether the desired records can stand beside those that are not ours.

use super::{NameRecords, RecordSet, Wanted};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::Name,
        records::{ProviderError, Type},
    },
};

pub fn conflict(message: String) -> ProviderError {
    ProviderError::new(DnsReason::Conflict, message)
}

/// `foreign` has the records that are not ours. `is_established` says that we, or a cluster that we share the name
/// with, already had its addresses or its CNAME.
pub fn check(name: &Name, foreign: &NameRecords, wanted: &Wanted, is_established: bool) -> Result<(), ProviderError> {
    let wants_cname = wanted.has(Type::Cname) && !wanted.flattens_cname;
    let is_in_the_way = |set: &&RecordSet| match set.type_ {
        Type::Ns => !wanted.has(Type::Ns),
        _ if wants_cname || wanted.has(Type::Ns) => true,
        Type::Cname => !wanted.flattens_cname || wanted.has_whole_sets(),
        type_ if !type_.is_whole_set() || !wanted.has_whole_sets() => false,
        // An AAAA record beside a stranger's A record would take over the clients that prefer IPv6.
        _ if !is_established || wanted.has(Type::Cname) => true,
        type_ => wanted.has(type_) && (!wanted.is_shared() || set.alias().is_some()),
    };
    let what = match foreign.at(name).filter(is_in_the_way).map(|set| set.type_).min() {
        Some(Type::Ns) => return Err(crate::dns::providers::hidden_by_delegation(name)),
        Some(type_) => format!("a record of type {}", type_.as_str()),
        None if foreign.has_routing_policy && wanted.has_whole_sets() => "a record with a routing policy".into(),
        None if wants_cname && foreign.has_other_types => "a record, beside which no CNAME can stand,".into(),
        None => return Ok(()),
    };
    let remedy = "Remove that record, or choose another name.";
    Err(conflict(format!("The server has {what} at this name that is not Moorline's. {remedy}")))
}
