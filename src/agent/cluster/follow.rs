//! Works out from the caches what the cluster wants of this node.

use ipnet::IpNet;
use parking_lot::Mutex;

use super::{Connection, annotations};
use crate::{
    agent::{
        inbox::Inbox,
        wanted::{Grant, Local},
    },
    runtime::{health::Problem, queue::Outcome, settings::config_key, view::Node},
};

impl Connection {
    /// While something is missing the keeper goes on with what it last heard.
    pub(super) fn follow(&self, inbox: &Inbox, waiting: &Mutex<Problem>) -> Outcome {
        let node = self.node.get(&self.own);
        let local = match &node {
            Some(node) => self.local(node),
            None => Err(format!("there is no Node {}; wait for its kubelet, or correct --node-name", self.own)),
        };
        waiting.lock().set(local.as_ref().err().cloned());
        inbox.post_local(local.ok(), node.map(|node| annotations::macs(&node.annotations)).unwrap_or_default());
        Ok(None)
    }

    fn local(&self, node: &Node) -> Result<Local, String> {
        let settings = self.settings.get(&config_key());
        let settings = settings.ok_or("the MoorlineConfig shows no settings yet; check that the operator runs")?;
        if node.pod_cidrs.is_empty() {
            return Err(no_subnet(node));
        }
        let grant = match self.lease.get(&self.own) {
            Some(lease) if lease.grant != Grant::Granted || same(&lease.subnets, &node.pod_cidrs) => {
                lease.grant.clone()
            }
            _ => Grant::Pending,
        };
        let network = &settings.network;
        let pools = self.pools.all();
        let pool_ranges = pools.iter().flat_map(|ranges| ranges.iter().copied());
        let listed = node.internal_ips.iter().chain(&node.external_ips).copied();
        Ok(Local {
            subnets: node.pod_cidrs.clone(),
            grant,
            node_addresses: annotations::chosen_addresses(&node.annotations).chain(listed).collect(),
            iface: Some(network.agent.iface.trim().to_owned()).filter(|iface| !iface.is_empty()),
            backend: network.backend,
            vni: network.vni,
            port: network.port,
            direct_routing: network.direct_routing,
            mtu: network.mtu,
            masquerade: network.masquerade,
            pod_ranges: IpNet::aggregate(
                &network.cluster_cidrs.iter().map(|cidr| cidr.net()).chain(pool_ranges).collect(),
            ),
            non_masquerade: network.non_masquerade_cidrs.iter().map(|cidr| cidr.net()).collect(),
        })
    }
}

pub(super) fn no_subnet(node: &Node) -> String {
    format!("this node has no pod subnet yet; `kubectl get subnetlease {} -o wide` says why", node.name)
}

fn same(these: &[IpNet], those: &[IpNet]) -> bool {
    these.len() == those.len() && these.iter().all(|subnet| those.contains(subnet))
}
