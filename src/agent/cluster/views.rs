//! The few fields that the agent reads of each kind.

use std::{
    borrow::Cow,
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    agent::wanted::{End, Family, Grant, Peer},
    api::{AnnouncedBackend, Cidr, MoorlineConfigSpec},
    controller::conditions::{ANNOUNCED, NO_AGENT, OVERLAP, READY},
    k8s::view::Meta,
    settings::Settings,
    wellknown::flannel,
};

pub const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";

#[derive(Deserialize)]
struct Object<Status> {
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition<'a> {
    #[serde(borrow)]
    r#type: Cow<'a, str>,
    #[serde(borrow)]
    status: Cow<'a, str>,
    #[serde(borrow)]
    reason: Cow<'a, str>,
    #[serde(borrow)]
    message: Cow<'a, str>,
    #[serde(rename = "observedGeneration")]
    observed_generation: i64,
}

/// Of a SubnetLease. Its conditions are also all that is read of a Node's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    subnets: Vec<Cidr>,
    #[serde(rename = "publicIP")]
    public_ip: Option<Ipv4Addr>,
    #[serde(rename = "publicIPv6")]
    public_ipv6: Option<Ipv6Addr>,
    backend: Option<AnnouncedBackend>,
    #[serde(rename = "heartbeatRequestedSince")]
    heartbeat_requested_since: Option<IgnoredAny>,
    #[serde(borrow)]
    conditions: Vec<Condition<'a>>,
}

impl<'a> Status<'a> {
    fn of(json: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str::<Object<Self>>(json).map(|object| object.status)
    }

    fn condition(&self, type_: &str) -> Option<&Condition<'a>> {
        self.conditions.iter().find(|condition| condition.r#type == type_)
    }

    /// Whether it says nothing about a Node: the operator has not seen the lease yet, or finds no Node for it.
    fn is_blank(&self) -> bool {
        self.condition(READY).is_none_or(|ready| ready.reason == "NodeMissing")
    }

    fn verdict(&self, type_: &str) -> Grant {
        match self.condition(type_) {
            Some(found) if found.status == "True" => Grant::Granted,
            Some(found) => Grant::Refused(format!("{} ({})", found.reason, found.message.trim_end_matches('.'))),
            None => Grant::Pending,
        }
    }
}

/// Another node's SubnetLease.
#[derive(PartialEq)]
pub struct PeerLease {
    pub peer: Arc<Peer>,
    pub is_blank: bool,
    /// The subnets that the node holds, if it has not announced how to reach them.
    pub unrouted: Box<[IpNet]>,
}

impl PeerLease {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        let status = Status::of(json)?;
        let peer = Arc::new(peer(&status));
        let holds_unrouted = !matches!(*peer, Peer::Announced { .. }) && status.verdict(READY) == Grant::Granted;
        let unrouted = if holds_unrouted { &status.subnets[..] } else { &[] };
        Ok(Self { peer, is_blank: status.is_blank(), unrouted: unrouted.iter().map(|subnet| subnet.net()).collect() })
    }

    /// The subnets that are this node's alone.
    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        self.peer.subnets().chain(self.unrouted.iter().copied())
    }
}

fn peer(status: &Status) -> Peer {
    if status.condition(ANNOUNCED).is_some_and(|announced| announced.reason == NO_AGENT) {
        return Peer::Silent;
    }
    for type_ in [READY, ANNOUNCED] {
        match status.verdict(type_) {
            Grant::Granted => {}
            Grant::Pending => return Peer::Silent,
            Grant::Refused(why) => return Peer::Refused(format!("its SubnetLease is not {type_}: {why}").into()),
        }
    }
    let Some(backend) = &status.backend else { return Peer::Silent };
    let ends = status.subnets.iter().map(|subnet| {
        let (subnet, family) = (subnet.net(), Family::of(subnet.net().addr()));
        let address = family.pick(status.public_ip.map(IpAddr::from), status.public_ipv6.map(IpAddr::from));
        End {
            subnet,
            address,
            mac: family.pick(&backend.data, &backend.data_v6).as_deref().and_then(flannel::vtep_mac),
        }
    });
    Peer::Announced { backend: backend.type_.as_str().into(), ends: ends.collect() }
}

#[derive(PartialEq)]
pub struct OwnLease {
    pub subnets: Vec<IpNet>,
    pub grant: Grant,
    pub wants_heartbeats: bool,
}

pub fn own_lease(json: &str) -> serde_json::Result<OwnLease> {
    let status = Status::of(json)?;
    Ok(OwnLease {
        subnets: status.subnets.iter().map(|subnet| subnet.net()).collect(),
        grant: if status.is_blank() { Grant::Pending } else { status.verdict(READY) },
        wants_heartbeats: status.heartbeat_requested_since.is_some(),
    })
}

/// A Node's `NetworkUnavailable`.
#[derive(Debug, PartialEq)]
pub struct NetworkCondition {
    pub unavailable: bool,
    pub reason: String,
    pub message: String,
}

pub fn network_condition(json: &str) -> serde_json::Result<Option<NetworkCondition>> {
    Ok(Status::of(json)?.condition(NETWORK_UNAVAILABLE).map(|found| NetworkCondition {
        unavailable: found.status != "False",
        reason: found.reason.to_string(),
        message: found.message.to_string(),
    }))
}

/// A pool's ranges, less those that it excludes: they often hold machines, which must not be taken for pods.
/// `accepted` has each pool's last ranges that the operator did not refuse, by its UID.
pub fn pool_ranges(json: &str, accepted: &mut HashMap<String, Vec<IpNet>>) -> serde_json::Result<Option<Vec<IpNet>>> {
    #[derive(Deserialize)]
    struct Pool {
        metadata: Meta,
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        cidrs: Vec<Cidr>,
        #[serde(default)]
        exclude: Vec<Cidr>,
    }
    let Pool { metadata, spec: Spec { cidrs, exclude } } = serde_json::from_str(json)?;
    // A mistyped range must change no rule, so each edit waits for the verdict on it.
    if Status::of(json)?
        .condition(READY)
        .is_none_or(|ready| ready.reason == OVERLAP || ready.observed_generation < metadata.generation)
    {
        return Ok(accepted.get(&metadata.uid).cloned());
    }
    let (mut open, mut kept): (Vec<_>, _) = (cidrs.into_iter().map(Cidr::net).collect(), Vec::new());
    while let Some(range) = open.pop() {
        if exclude.iter().any(|excluded| excluded.net().contains(&range)) {
            continue;
        }
        if exclude.iter().any(|excluded| range.contains(&excluded.net())) {
            open.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten());
        } else {
            kept.push(range);
        }
    }
    Ok(Some(accepted.entry(metadata.uid).insert_entry(IpNet::aggregate(&kept)).get().clone()))
}

/// `None` until the operator has said which settings are in force. `enabled` is the last that enabled agents.
pub fn settings(json: &str, enabled: &mut Option<Settings>) -> serde_json::Result<Option<Settings>> {
    #[derive(Default, Deserialize)]
    struct Status {
        effective: Option<MoorlineConfigSpec>,
    }
    let effective = serde_json::from_str::<Object<Status>>(json)?.status.effective;
    let Some(spec) = effective else { return Ok(None) };
    let mut settings = Settings::default().overlaid(&MoorlineConfigSpec { dns: None, edge: None, ..spec });
    let network = &mut settings.network;
    if network.agent.enabled {
        *enabled = Some(settings.clone());
    } else if let Some(Settings { network: last, .. }) = enabled {
        // Agents that are being stopped leave the tunnel as it is, whatever the flags say of it.
        (network.backend, network.vni, network.port) = (last.backend, last.vni, last.port);
    }
    Ok(Some(settings))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_pool_excludes_is_no_pod_range_and_nor_is_what_was_refused() {
        let mut accepted = HashMap::new();
        let mut ranges = |range: &str, reason: &str| {
            let spec = json!({"cidrs": [range, "fd00::/48"], "exclude": ["10.80.0.0/18", "fd00::/40"]});
            let status = json!({"conditions": [{"type": "Ready", "reason": reason}]});
            pool_ranges(&json!({"metadata": {}, "spec": spec, "status": status}).to_string(), &mut accepted).unwrap()
        };
        let expected = ["10.80.64.0/18", "10.80.128.0/17"].map(|range| range.parse::<IpNet>().unwrap());
        assert_eq!(ranges("10.0.0.0/8", "Overlap"), None);
        assert_eq!(ranges("10.80.0.0/16", "Usable").unwrap(), expected);
        assert_eq!(ranges("10.0.0.0/8", "Overlap").unwrap(), expected);
    }

    #[test]
    fn settings_that_disable_running_agents_leave_their_tunnel_alone() {
        let mut last = None;
        let mut vni_after = |enabled: bool, vni: u32| {
            let network = format!(r#"{{"agent": {{"enabled": {enabled}}}, "vni": {vni}}}"#);
            let config = format!(r#"{{"status": {{"effective": {{"network": {network}}}}}}}"#);
            settings(&config, &mut last).unwrap().unwrap().network.vni
        };
        assert_eq!([vni_after(false, 5), vni_after(true, 7), vni_after(false, 1), vni_after(true, 9)], [5, 7, 7, 9]);
    }

    #[test]
    fn only_a_lease_that_is_ready_and_announced_is_a_peer() {
        let lease = |ready, announced| {
            let conditions =
                format!(r#"{{"type":"Ready","status":"{ready}"}},{{"type":"Announced","status":"{announced}"}}"#);
            peer(
                &Status::of(&format!(r#"{{"status":{{"backend":{{"type":"vxlan"}},"conditions":[{conditions}]}}}}"#))
                    .unwrap(),
            )
        };
        assert!(matches!(lease("True", "True"), Peer::Announced { .. }));
        assert!(matches!((lease("False", "True"), lease("True", "False")), (Peer::Refused(_), Peer::Refused(_))));
        assert_eq!(peer(&Status::default()), Peer::Silent);
    }
}
