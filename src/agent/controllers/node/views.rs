//! What the agent's caches keep of each kind of object. A change to any other field wakes nothing.

use std::{
    borrow::Cow,
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    agent::{
        desired::{Endpoint, LeaseState, Peer, WireguardPeer},
        family::Family,
    },
    api::{
        AnnouncedBackend, Cidr, MoorlineConfigSpec,
        reasons::subnet::{LeaseReason, PoolReason},
    },
    controller::conditions::{ANNOUNCED, READY},
    k8s::view::{Meta, MetadataOnly},
    settings::Settings,
    util::text::clipped,
    wellknown::{
        flannel,
        path_report::{self, PathAnswer},
        wireguard::{self, BackendData, DEFAULT_PORTS, ROTATE_KEY_ANNOTATION},
    },
};

pub const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";
const MAX_REQUEST_BYTES: usize = 256;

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

impl Condition<'_> {
    fn has_reason(&self, reason: impl Into<&'static str>) -> bool {
        self.reason == reason.into()
    }
}

/// A SubnetLease's status. It also serves to read the conditions of a Node or a SubnetPool.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    subnets: Vec<Cidr>,
    #[serde(rename = "publicIP")]
    public_ip: Option<Ipv4Addr>,
    #[serde(rename = "publicIPv6")]
    public_ipv6: Option<Ipv6Addr>,
    #[serde(rename = "privateIP")]
    private_ip: Option<IpAddr>,
    #[serde(rename = "privateIPv6")]
    private_ipv6: Option<IpAddr>,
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

    /// A blank lease says nothing about its node: the operator has not seen the lease yet, or finds no Node for it.
    fn is_blank(&self) -> bool {
        self.condition(READY).is_none_or(|ready| ready.has_reason(LeaseReason::NodeMissing))
    }

    fn state_of(&self, type_: &str) -> LeaseState {
        match self.condition(type_) {
            Some(condition) if condition.status == "True" => LeaseState::Granted,
            Some(condition) => {
                LeaseState::Refused(format!("{} ({})", condition.reason, condition.message.trim_end_matches('.')))
            }
            None => LeaseState::Pending,
        }
    }
}

/// Another node's SubnetLease.
#[derive(PartialEq)]
pub struct PeerLease {
    pub peer: Arc<Peer>,
    pub is_blank: bool,
}

impl PeerLease {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        let status = Status::of(json)?;
        let mut peer = Arc::new(peer(&status));
        if !peer.is_announced() && status.state_of(READY) == LeaseState::Granted {
            peer = Peer::Unrouted { subnets: status.subnets.iter().map(|subnet| subnet.net()).collect(), cause: peer }
                .into();
        }
        Ok(Self { peer, is_blank: status.is_blank() })
    }

    /// The subnets that the operator has granted to the peer.
    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        self.peer.held_subnets()
    }
}

fn peer(status: &Status) -> Peer {
    if status.condition(ANNOUNCED).is_some_and(|announced| announced.has_reason(LeaseReason::NoAgent)) {
        return Peer::NotAnnounced;
    }
    for type_ in [READY, ANNOUNCED] {
        match status.state_of(type_) {
            LeaseState::Granted => {}
            LeaseState::Pending => return Peer::NotAnnounced,
            LeaseState::Refused(reason) => {
                return Peer::Refused(format!("its SubnetLease is not {type_}: {reason}").into());
            }
        }
    }
    let Some(backend) = &status.backend else { return Peer::NotAnnounced };
    let endpoints = status.subnets.iter().map(|subnet| {
        let (subnet, family) = (subnet.net(), Family::of(subnet.net().addr()));
        let address = family.pick(status.public_ip.map(IpAddr::from), status.public_ipv6.map(IpAddr::from));
        let data = family.pick(&backend.data, &backend.data_v6);
        let private_address = family.pick(status.private_ip, status.private_ipv6);
        Endpoint { subnet, address, private_address, mac: data.as_deref().and_then(flannel::vtep_mac) }
    });
    let wireguard = wireguard_peer(status, backend).map(Arc::new);
    Peer::Announced { backend: backend.type_.as_str().into(), endpoints: endpoints.collect(), wireguard }
}

fn wireguard_peer(status: &Status, backend: &AnnouncedBackend) -> Option<WireguardPeer> {
    let parse = |data: &Option<String>, default_port| {
        let data = BackendData::parse(data.as_ref().filter(|_| backend.type_ == wireguard::BACKEND_TYPE)?)?;
        Some(BackendData { port: if data.port == 0 { default_port } else { data.port }, ..data })
    };
    let (ipv4, ipv6) = (parse(&backend.data, DEFAULT_PORTS[0]), parse(&backend.data_v6, DEFAULT_PORTS[1]));
    let ipv6_port = ipv6.as_ref().map(|data| data.port);
    let mut data = ipv4.or(ipv6)?;
    if data.version > 0 {
        return Some(WireguardPeer { data, ipv6_port: None });
    }
    // flannel lists no addresses, and is dialled at its public ones.
    data.addresses =
        status.public_ip.map(IpAddr::from).into_iter().chain(status.public_ipv6.map(IpAddr::from)).collect();
    Some(WireguardPeer { ipv6_port: ipv6_port.filter(|port| *port != data.port && status.subnets.len() > 1), data })
}

/// What people have asked of the agent, in annotations of its Node.
#[derive(Default, PartialEq)]
pub struct NodeRequests {
    pub rotation: Option<String>,
    /// A request for the paths that has no answer yet.
    pub paths: Option<String>,
}

impl NodeRequests {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        let annotations = serde_json::from_str::<MetadataOnly>(json)?.metadata.annotations;
        let request = |key| annotations.get(key).map(|value| clipped(value.trim(), MAX_REQUEST_BYTES));
        let answer = annotations.get(path_report::ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
        let answered = answer.map(|answer: PathAnswer| answer.request);
        let paths = request(path_report::REQUEST_ANNOTATION).filter(|request| Some(request) != answered.as_ref());
        Ok(Self { rotation: request(ROTATE_KEY_ANNOTATION), paths })
    }
}

/// This node's SubnetLease.
#[derive(PartialEq)]
pub struct OwnLease {
    pub subnets: Vec<IpNet>,
    pub state: LeaseState,
    pub wants_heartbeats: bool,
}

impl OwnLease {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        let status = Status::of(json)?;
        Ok(Self {
            subnets: status.subnets.iter().map(|subnet| subnet.net()).collect(),
            state: if status.is_blank() { LeaseState::Pending } else { status.state_of(READY) },
            wants_heartbeats: status.heartbeat_requested_since.is_some(),
        })
    }
}

/// A Node's `NetworkUnavailable` condition.
#[derive(Debug, PartialEq)]
pub struct NetworkCondition {
    pub unavailable: bool,
    pub reason: String,
    pub message: String,
}

impl NetworkCondition {
    pub fn decode(json: &str) -> serde_json::Result<Option<Self>> {
        Ok(Status::of(json)?.condition(NETWORK_UNAVAILABLE).map(|condition| Self {
            unavailable: condition.status != "False",
            reason: condition.reason.to_string(),
            message: condition.message.to_string(),
        }))
    }
}

/// A pool's ranges without its excluded ranges, which often hold machines that must not be taken for pods.
/// `accepted` remembers, by UID, each pool's last ranges that the operator did not refuse.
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
    // A mistyped range must change no rule, so an edit counts only once the operator has accepted it.
    if Status::of(json)?
        .condition(READY)
        .is_none_or(|ready| ready.has_reason(PoolReason::Overlap) || ready.observed_generation < metadata.generation)
    {
        return Ok(accepted.get(&metadata.uid).cloned());
    }
    let ranges = subtract(cidrs.into_iter().map(Cidr::net).collect(), &exclude);
    accepted.insert(metadata.uid, ranges.clone());
    Ok(Some(ranges))
}

/// Halves each range until every piece lies wholly inside or wholly outside the excluded ranges.
fn subtract(mut ranges: Vec<IpNet>, exclude: &[Cidr]) -> Vec<IpNet> {
    let mut kept = Vec::new();
    while let Some(range) = ranges.pop() {
        if exclude.iter().any(|excluded| excluded.net().contains(&range)) {
            continue;
        }
        if exclude.iter().any(|excluded| range.contains(&excluded.net())) {
            ranges.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten());
        } else {
            kept.push(range);
        }
    }
    IpNet::aggregate(&kept)
}

/// `None` until the operator has published the effective settings. `last_enabled` remembers the last settings in which
/// agents were enabled.
pub fn settings(json: &str, last_enabled: &mut Option<Settings>) -> serde_json::Result<Option<Settings>> {
    #[derive(Default, Deserialize)]
    struct Status {
        effective: Option<MoorlineConfigSpec>,
    }
    let effective = serde_json::from_str::<Object<Status>>(json)?.status.effective;
    let Some(spec) = effective else { return Ok(None) };
    let mut settings = Settings::default().overlaid(&MoorlineConfigSpec { dns: None, ..spec });
    let network = &mut settings.network;
    if network.agent.enabled {
        *last_enabled = Some(settings.clone());
    } else if let Some(Settings { network: last, .. }) = last_enabled {
        // Agents are being switched off. They leave their tunnel as it is, even if its settings revert to defaults.
        network.keep_tunnel_of(last);
    }
    Ok(Some(settings))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn excluded_or_refused_ranges_are_no_pod_ranges() {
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
    fn disabling_agents_leaves_their_tunnel_alone() {
        let mut last = None;
        let mut vni_after = |enabled: bool, vni: u32| {
            let network = format!(r#"{{"agent": {{"enabled": {enabled}}}, "vni": {vni}}}"#);
            let config = format!(r#"{{"status": {{"effective": {{"network": {network}}}}}}}"#);
            settings(&config, &mut last).unwrap().unwrap().network.vni
        };
        assert_eq!([vni_after(false, 5), vni_after(true, 7), vni_after(false, 1), vni_after(true, 9)], [5, 7, 7, 9]);
    }

    #[test]
    fn a_peer_needs_a_ready_announced_lease() {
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
        assert_eq!(peer(&Status::default()), Peer::NotAnnounced);
    }
}
