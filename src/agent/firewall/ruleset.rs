//! The desired contents of the table `inet moorline`, and the nftables transactions that produce them.
//!
//! The names of the table, its chains and its sets are released.

use std::collections::BTreeSet;

use ipnet::IpNet;
use nftables::{
    batch::Batch,
    expr::{
        BinaryOperation, Expression, Meta, MetaKey, NamedExpression, Payload, PayloadField, Prefix, RT, RTFamily,
        RTKey, SetItem,
    },
    schema::{self, NfListObject, SetFlag, SetType, SetTypeValue},
    stmt::{Match, NAT, NATFlag, Operator, Statement},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};

use crate::agent::{backend, desired::NodeConfig, family::Family, wireguard::DEVICE};

pub const TABLE: &str = "moorline";
/// kube-proxy sets this bit on the packets that it masquerades itself.
const KUBE_PROXY_MARK: u32 = 0x4000;
/// kube-proxy's own NAT chain has the priority 100.
const AFTER_KUBE_PROXY: i32 = 110;
const ACCEPT: Statement = Statement::Accept(None);
const DROP: Statement = Statement::Drop(None);
const RETURN: Statement = Statement::Return(None);

type Rule = Vec<Statement<'static>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ruleset {
    pub sets: Vec<AddressSet>,
    chains: Vec<Chain>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressSet {
    pub name: &'static str,
    family: Family,
    /// Sorted, and without overlaps.
    pub ranges: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq)]
struct Chain {
    name: &'static str,
    type_: NfChainType,
    hook: NfHook,
    priority: i32,
    rules: Vec<Rule>,
}

/// What the rules need to know of the node's routes.
#[derive(Default)]
pub struct Routing<'a> {
    /// The peers' subnets that are routed outside the tunnel. The rules match all other peers by the tunnel's name, so
    /// those never change the ruleset.
    pub direct: &'a [IpNet],
    /// The subnets whose uplink is gone.
    pub stranded: &'a [IpNet],
    /// The subnets for which, as for the pod ranges, the backend wireguard lets nothing pass in clear.
    pub encrypted: &'a [IpNet],
    /// The names of the node's uplinks.
    pub uplinks: BTreeSet<&'a str>,
}

impl Ruleset {
    pub fn new(config: &NodeConfig, Routing { direct, stranded, encrypted, uplinks }: Routing) -> Self {
        let backend = backend::for_config(config);
        let pod_ranges = IpNet::aggregate(&[direct, encrypted, &config.known_pod_ranges()].concat());
        let exempt_ranges = IpNet::aggregate(&config.non_masquerade);
        let (mut sets, mut forward, mut nat) = (Vec::new(), Vec::new(), vec![vec![has_kube_proxy_mark(), RETURN]]);
        let (mut guards, direct_ranges) = (ClearTextGuards::default(), IpNet::aggregate(&direct.to_vec()));
        for subnet in &config.subnets {
            let family = Family::of(subnet.addr());
            let set = |name, ranges| AddressSet { name, family, ranges: family.among(ranges).collect() };
            let pods = set(family.pick("pods4", "pods6"), &pod_ranges);
            let exempt = set(family.pick("exempt4", "exempt6"), &exempt_ranges);
            forward.push(vec![is(source(family), pods.reference()), ACCEPT]);
            forward.push(vec![is(destination(family), pods.reference()), ACCEPT]);
            nat.extend(masquerade_rules(*subnet, backend.tunnel_name(family), &pods, &exempt));
            if let Some(wireguard) = &config.wireguard {
                let name = family.pick("direct4", "direct6");
                let neighbours = wireguard.direct_routing.then(|| set(name, &direct_ranges));
                guards.add(*subnet, &pods, neighbours.as_ref(), &uplinks);
                sets.extend(neighbours);
            }
            sets.extend([pods, exempt]);
        }

        let chain = |name, type_, hook, priority, rules| Chain { name, type_, hook, priority, rules };
        let mut chains = vec![chain("forward", NfChainType::Filter, NfHook::Forward, 0, forward)];
        if config.masquerade {
            chains.push(chain("postrouting", NfChainType::NAT, NfHook::Postrouting, AFTER_KUBE_PROXY, nat));
        }
        for (name, hook, rules) in [
            ("encrypted_forward", NfHook::Forward, guards.forward),
            ("encrypted_out", NfHook::Postrouting, guards.out),
            ("encrypted_in", NfHook::Prerouting, guards.ingress),
        ] {
            if !rules.is_empty() {
                chains.push(chain(name, NfChainType::Filter, hook, -1, rules));
            }
        }
        if !stranded.is_empty() {
            chains.push(chain("stranded", NfChainType::Filter, NfHook::Postrouting, 0, drop_rules(stranded)));
        }
        Self { sets, chains }
    }

    /// Replaces whatever the table holds. The kernel commits a batch atomically, so no packet sees a partial table.
    pub fn replace_table(&self) -> Batch<'static> {
        let mut batch = delete_table();
        batch.add(table());
        for set in &self.sets {
            batch.add(set.declaration());
            if let Some(elements) = set.elements(&set.ranges) {
                batch.add(elements);
            }
        }
        for chain in &self.chains {
            chain.add_to(&mut batch);
        }
        batch
    }

    /// Adds and deletes only the set elements that differ from `old`. `None` if anything else differs too.
    pub fn update_sets(&self, old: &Self) -> Option<Batch<'static>> {
        let has_same_sets = self.sets.iter().map(|set| set.name).eq(old.sets.iter().map(|set| set.name));
        if !has_same_sets || self.chains != old.chains {
            return None;
        }
        let mut batch = Batch::new();
        for (new, old) in self.sets.iter().zip(&old.sets) {
            // Deletions go first, because a new range may overlap one that it replaces.
            if let Some(removed) = old.elements(&old.ranges_missing_from(new)) {
                batch.delete(removed);
            }
            if let Some(added) = new.elements(&new.ranges_missing_from(old)) {
                batch.add(added);
            }
        }
        Some(batch)
    }
}

/// Succeeds even if there is no table, because it adds the table first.
pub fn delete_table() -> Batch<'static> {
    let mut batch = Batch::new();
    batch.add(table());
    batch.delete(table());
    batch
}

/// Drops pod traffic between nodes that would pass outside WireGuard's device. The rules outlive the agent and the
/// device. They leave the machine's own address alone, so that a mistyped pod range cannot cut it off from the API
/// server.
#[derive(Default)]
struct ClearTextGuards {
    forward: Vec<Rule>,
    /// IPVS sends a pod's packets on without passing the forward hook.
    out: Vec<Rule>,
    ingress: Vec<Rule>,
}

impl ClearTextGuards {
    /// `neighbours` are the subnets that `directRouting` exempts.
    fn add(&mut self, subnet: IpNet, pods: &AddressSet, neighbours: Option<&AddressSet>, uplinks: &BTreeSet<&str>) {
        let family = pods.family;
        let is_other_pod = |address: fn(Family) -> _| {
            vec![is(address(family), pods.reference()), is_not(address(family), range(subnet))]
        };
        let drop_outside = |interface| vec![is_not(meta(interface), Expression::String(DEVICE.into())), DROP];
        let mut leaves = is_other_pod(destination);
        leaves.extend(neighbours.map(|neighbours| is_not(destination(family), neighbours.reference())));
        leaves.extend(drop_outside(MetaKey::Oifname));
        self.out.push([vec![is(source(family), range(subnet))], leaves.clone()].concat());
        // An ICMP error comes from the machine's own address, and quotes the start of the packet that caused it.
        self.out.push([vec![is_icmp_error(family)], leaves.clone()].concat());
        self.forward.push(leaves);
        // While the node gives up its subnet, a decrypted packet for that subnet may find only the default route.
        let was_decrypted = is(meta(MetaKey::Iifname), Expression::String(DEVICE.into()));
        let to_gateway = is_not(next_hop(family), range(subnet));
        // The default route of a VPN, or of a PPPoE or mobile link, has no gateway. Pods are always on Ethernet.
        // The route of last resort leads back into the device, where the agent drops the packet and counts it.
        let to_other_link_type = vec![
            is_not(meta(MetaKey::Oiftype), Expression::String("ether".into())),
            is_not(meta(MetaKey::Oifname), Expression::String(DEVICE.into())),
        ];
        let to_uplinks =
            uplinks.iter().map(|name| vec![is(meta(MetaKey::Oifname), Expression::String(name.to_string().into()))]);
        for way_out in [vec![to_gateway], to_other_link_type].into_iter().chain(to_uplinks) {
            let to_own_subnet = vec![was_decrypted.clone(), is(destination(family), range(subnet))];
            self.forward.push([to_own_subnet, way_out, vec![DROP]].concat());
        }
        // A neighbour may start to send in clear a moment before this node has its route.
        if neighbours.is_none() {
            let to_own_pod = vec![is(destination(family), range(subnet))];
            self.ingress.push([to_own_pod, is_other_pod(source), drop_outside(MetaKey::Iifname)].concat());
        }
    }
}

fn masquerade_rules(subnet: IpNet, tunnel: Option<String>, pods: &AddressSet, exempt: &AddressSet) -> Vec<Rule> {
    let family = pods.family;
    let multicast = family.pick(prefix("224.0.0.0".into(), 4), prefix("ff00::".into(), 8));
    let to = |addresses| is(destination(family), addresses);
    // A packet from outside to another node's pod is masqueraded, so that the reply returns through this node.
    let not_from_pod = || is_not(source(family), pods.reference());
    let mut rules = Vec::new();
    if let Some(tunnel) = tunnel {
        let into_tunnel = is(meta(MetaKey::Oifname), Expression::String(tunnel.into()));
        rules.extend([vec![into_tunnel.clone(), not_from_pod(), masquerade()], vec![into_tunnel, RETURN]]);
    }
    rules.extend([
        vec![to(range(subnet)), RETURN],
        vec![to(pods.reference()), not_from_pod(), masquerade()],
        vec![to(pods.reference()), RETURN],
        vec![to(exempt.reference()), RETURN],
        vec![is(source(family), range(subnet)), is_not(destination(family), multicast), masquerade()],
    ]);
    rules
}

/// Without these rules, packets to subnets that have lost their route would leave by the default route, unencrypted.
fn drop_rules(subnets: &[IpNet]) -> Vec<Rule> {
    let (subnets, mut rules) = (IpNet::aggregate(&subnets.to_vec()), Vec::new());
    for family in Family::BOTH {
        let items: Vec<_> = family.among(&subnets).map(|subnet| SetItem::Element(range(subnet))).collect();
        if !items.is_empty() {
            let subnets = Expression::Named(NamedExpression::Set(items));
            rules.push(vec![is(destination(family), subnets), DROP]);
        }
    }
    rules
}

impl AddressSet {
    fn reference(&self) -> Expression<'static> {
        Expression::String(format!("@{}", self.name).into())
    }

    fn ranges_missing_from(&self, other: &Self) -> Vec<IpNet> {
        self.ranges.iter().copied().filter(|range| other.ranges.binary_search(range).is_err()).collect()
    }

    fn declaration(&self) -> NfListObject<'static> {
        NfListObject::Set(Box::new(schema::Set {
            family: NfFamily::INet,
            table: TABLE.into(),
            name: self.name.into(),
            set_type: SetTypeValue::Single(self.family.pick(SetType::Ipv4Addr, SetType::Ipv6Addr)),
            flags: Some([SetFlag::Interval].into()),
            ..schema::Set::default()
        }))
    }

    /// `None` if there are no ranges, because nft rejects an empty list of elements.
    fn elements(&self, ranges: &[IpNet]) -> Option<NfListObject<'static>> {
        let elem = ranges.iter().copied().map(range).collect();
        let elements = schema::Element { family: NfFamily::INet, table: TABLE.into(), name: self.name.into(), elem };
        (!ranges.is_empty()).then_some(NfListObject::Element(elements))
    }
}

impl Chain {
    fn add_to(&self, batch: &mut Batch<'static>) {
        batch.add(NfListObject::Chain(schema::Chain {
            family: NfFamily::INet,
            table: TABLE.into(),
            name: self.name.into(),
            _type: Some(self.type_),
            hook: Some(self.hook),
            prio: Some(self.priority),
            policy: Some(NfChainPolicy::Accept),
            ..schema::Chain::default()
        }));
        for rule in &self.rules {
            batch.add(NfListObject::Rule(schema::Rule {
                family: NfFamily::INet,
                table: TABLE.into(),
                chain: self.name.into(),
                expr: rule.clone().into(),
                ..schema::Rule::default()
            }));
        }
    }
}

fn table() -> NfListObject<'static> {
    NfListObject::Table(schema::Table { family: NfFamily::INet, name: TABLE.into(), handle: None })
}

fn is(left: Expression<'static>, right: Expression<'static>) -> Statement<'static> {
    Statement::Match(Match { left, right, op: Operator::EQ })
}

fn is_not(left: Expression<'static>, right: Expression<'static>) -> Statement<'static> {
    Statement::Match(Match { left, right, op: Operator::NEQ })
}

fn has_kube_proxy_mark() -> Statement<'static> {
    let bit = BinaryOperation::AND(meta(MetaKey::Mark), Expression::Number(KUBE_PROXY_MARK));
    is_not(Expression::BinaryOperation(Box::new(bit)), Expression::Number(0))
}

fn is_icmp_error(family: Family) -> Statement<'static> {
    let field = PayloadField { protocol: family.pick("icmp", "icmpv6").into(), field: "type".into() };
    // Unreachable, redirect or too big, time exceeded, and parameter problem.
    let types = family.pick([3, 5, 11, 12], [1, 2, 3, 4]).map(|type_| SetItem::Element(Expression::Number(type_)));
    is(
        Expression::Named(NamedExpression::Payload(Payload::PayloadField(field))),
        Expression::Named(NamedExpression::Set(types.into())),
    )
}

fn masquerade() -> Statement<'static> {
    Statement::Masquerade(Some(NAT {
        addr: None,
        family: None,
        port: None,
        flags: Some([NATFlag::FullyRandom].into()),
    }))
}

fn source(family: Family) -> Expression<'static> {
    ip_header(family, "saddr")
}

fn destination(family: Family) -> Expression<'static> {
    ip_header(family, "daddr")
}

fn ip_header(family: Family, field: &'static str) -> Expression<'static> {
    let field = PayloadField { protocol: family.pick("ip", "ip6").into(), field: field.into() };
    Expression::Named(NamedExpression::Payload(Payload::PayloadField(field)))
}

fn next_hop(family: Family) -> Expression<'static> {
    let family = Some(family.pick(RTFamily::IP, RTFamily::IP6));
    Expression::Named(NamedExpression::RT(RT { key: RTKey::NextHop, family }))
}

fn meta(key: MetaKey) -> Expression<'static> {
    Expression::Named(NamedExpression::Meta(Meta { key }))
}

fn range(range: IpNet) -> Expression<'static> {
    prefix(range.addr().to_string(), range.prefix_len())
}

fn prefix(address: String, length: u8) -> Expression<'static> {
    let addr = Box::new(Expression::String(address.into()));
    Expression::Named(NamedExpression::Prefix(Prefix { addr, len: length.into() }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_direct_peers(config: &NodeConfig, subnets: &[&str]) -> Ruleset {
        let direct: Vec<_> = subnets.iter().map(|subnet| subnet.parse().unwrap()).collect();
        Ruleset::new(config, Routing { direct: &direct, ..Routing::default() })
    }

    #[test]
    fn a_peer_changes_only_its_own_elements() {
        let old = with_direct_peers(&NodeConfig::sample(), &["10.1.0.0/24", "10.9.0.0/24"]);
        let new = with_direct_peers(&NodeConfig::sample(), &["10.1.0.0/24", "10.1.1.0/24", "10.9.0.0/24"]);
        let element = |length: u8| {
            let elem = json!([{"prefix": {"addr": "10.1.0.0", "len": length}}]);
            json!({"element": {"family": "inet", "table": "moorline", "name": "pods4", "elem": elem}})
        };
        let update = json!(new.update_sets(&old).unwrap().to_nftables());
        assert_eq!(update, json!({"nftables": [{"delete": element(24)}, {"add": element(23)}]}));
    }

    #[test]
    fn a_changed_rule_is_no_set_update() {
        let old = with_direct_peers(&NodeConfig::sample(), &[]);
        for config in
            [NodeConfig { masquerade: false, ..NodeConfig::sample() }, NodeConfig { vni: 2, ..NodeConfig::sample() }]
        {
            assert!(with_direct_peers(&config, &[]).update_sets(&old).is_none());
        }
    }
}
