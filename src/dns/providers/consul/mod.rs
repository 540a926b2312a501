//! Registers each name as a service in a Consul catalog.
//!
//! All instances go on one synthetic node. No agent runs that node, so Consul's anti-entropy never removes them.

mod acl;
mod catalog;
mod config;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
pub use catalog::check_meta;
use catalog::{Instance, Node, NodeServices, Operation, Tenancy, WithTenancy};
use config::Config;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, Response, StatusCode};

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup, Verb, held_by,
    http::{excerpt, url_encoded},
};
use crate::{
    api::{ConsulProvider, reasons::dns::DnsReason},
    dns::{name::Name, records::ProviderError},
};

/// Well below Consul's default limit of 200 connections from one address.
const CONCURRENT_CHECKS: usize = 8;
/// Consul before 1.14 allows 64 operations in a transaction. One is reserved for creating the node.
const MAX_OPERATIONS: usize = 63;

/// The instances of one service that have our owner ID or an adoptable one, by ID.
type Held = BTreeMap<String, Instance>;

#[derive(Clone)]
pub struct Consul {
    config: Config,
    node: Node,
    /// As of the last read or write.
    node_exists: bool,
    owner: String,
    /// The DnsProvider's name.
    provider: String,
    adoptable_owners: Vec<String>,
}

impl Consul {
    pub fn new(spec: &ConsulProvider, setup: &Setup) -> Result<Self, ProviderError> {
        let config = Config::parse(spec, setup)?;
        let meta = catalog::marked([]);
        let adoptable = setup.provider.spec.adopt.iter().flat_map(|adopt| &adopt.owners);
        Ok(Self {
            node: Node { node: config.node_name.clone(), address: "127.0.0.1".into(), meta, modify_index: 0 },
            config,
            node_exists: false,
            owner: setup.owner.into(),
            provider: setup.provider.name.to_string(),
            adoptable_owners: adoptable.map(|id| id.trim().into()).collect(),
        })
    }

    /// Returns the response whatever its status.
    async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>, Error> {
        let Config { url, datacenter, tenancy, .. } = &self.config;
        let mut uri = format!("{url}/v1/{path}");
        for (key, value) in [("dc", datacenter), ("ns", &tenancy.namespace), ("partition", &tenancy.partition)] {
            if !value.is_empty() {
                uri += &format!("{}{key}={}", if uri.contains('?') { '&' } else { '?' }, url_encoded(value));
            }
        }
        let mut request = Request::builder().method(method).uri(uri);
        if let Some(token) = &self.config.token {
            request = request.header("x-consul-token", token);
        }
        let request = request.body(body.into()).map_err(|error| Error::rejected(error.to_string()))?;
        self.config.http.send(request).await
    }

    async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Bytes>, Error> {
        let response = self.send(method, path, body).await?;
        if response.status() == StatusCode::OK {
            Ok(response)
        } else {
            Err(self.error_for(response.status(), response.body()))
        }
    }

    fn node_operation<'a>(&self, verb: &'static str, object: &'a Node) -> Operation<'a> {
        // Nodes belong to a partition, but to no namespace.
        let tenancy = Tenancy { namespace: String::new(), ..self.config.tenancy.clone() };
        Operation::Node { verb, node: WithTenancy { object, tenancy } }
    }

    fn error_for(&self, status: StatusCode, body: &[u8]) -> Error {
        let acl_remedy = format!("It needs write access to the node {} and to each service.", self.node.node);
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Error::down(DnsReason::Unauthorized, format!("Consul refuses the ACL token. {acl_remedy}"))
            }
            StatusCode::CONFLICT => {
                let rollback: catalog::Rollback = serde_json::from_slice(body).unwrap_or_default();
                let cause = rollback.errors.first().map(|error| excerpt(error.what.as_bytes())).unwrap_or_default();
                if cause.contains("Permission denied") {
                    Error::rejected(format!("The ACL token may not make this change. {acl_remedy}"))
                } else {
                    Error::rejected(format!("Consul refuses the change: {cause}"))
                }
            }
            StatusCode::PAYLOAD_TOO_LARGE => {
                Error::rejected("The change is too large for Consul. Use fewer or shorter tags.")
            }
            _ => {
                let (url, cause) = (&self.config.url, excerpt(body));
                let message = format!("{url} answers {status}: {cause}. Check consul.address, and Consul.");
                Error::down(DnsReason::Unreachable, message)
            }
        }
    }

    /// Reads our node, with the instances of one service or of all. `None` if the node does not exist.
    async fn read_node(&mut self, service: Option<&str>) -> Result<Option<NodeServices>, Error> {
        let node_name = &self.node.node;
        let mut path = format!("catalog/node/{}?consistent", url_encoded(node_name));
        if let Some(service) = service {
            // A service's name is a DNS label, so it contains nothing to escape in the filter.
            path += &format!("&filter={}", url_encoded(&format!("Service == \"{service}\"")));
        }
        let response = self.call(Method::GET, &path, Vec::new()).await?;
        let mut found: Option<NodeServices> = serde_json::from_slice(response.body())
            .map_err(|_| Error::down(DnsReason::Unreachable, "The answer is not Consul's. Check consul.address."))?;
        if found.as_ref().is_some_and(|found| !catalog::is_marked(&found.node.meta)) {
            let remedy = "An agent would remove the instances there, so choose another consul.nodeName.";
            let message = format!("The Consul node {node_name} is not Moorline's. {remedy}");
            return Err(Error::down(DnsReason::Conflict, message));
        }
        match &mut found {
            Some(found) => found.is_filtered = acl::is_filtered(&response),
            None => self.check_node_is_visible().await?,
        }
        let node_was_lost = self.node_exists && found.is_none();
        self.node_exists = found.is_some();
        if node_was_lost {
            // `Down` discards the cache, so that every name is registered again.
            let message = "Consul has lost Moorline's node. Its services are being registered again.";
            return Err(Error::down(DnsReason::Unreachable, message));
        }
        Ok(found)
    }

    /// The instances that are ours or adoptable, grouped by DNS name.
    async fn read_instances(&mut self, service: Option<&str>) -> Result<HashMap<Name, Held>, Error> {
        let mut held = HashMap::<_, Held>::new();
        for (id, instance) in self.read_node(service).await?.into_iter().flat_map(|found| found.services) {
            if catalog::is_marked(&instance.meta)
                && let Some(owner) = instance.meta.get(catalog::OWNER)
                && (*owner == self.owner || self.adoptable_owners.contains(owner))
                && let Some(Ok(name)) = instance.meta.get(catalog::NAME).map(|name| Name::parse(name))
            {
                held.entry(name).or_default().insert(id, instance);
            }
        }
        Ok(held)
    }

    fn is_own(&self, instance: &Instance) -> bool {
        let meta = &instance.meta;
        (meta.get(catalog::OWNER), meta.get(catalog::PROVIDER)) == (Some(&self.owner), Some(&self.provider))
    }

    async fn transact(&self, operations: &[Operation<'_>]) -> Result<(), Error> {
        let body = serde_json::to_vec(operations).map_err(|error| Error::rejected(error.to_string()))?;
        self.call(Method::PUT, "txn", body).await.map(drop)
    }
}

fn service_of(name: &Name) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// The verb and the instance of each operation. Additions come first, so that a service is never empty
/// between the transactions of a large change.
fn edits(change: &Change<Held>) -> impl Iterator<Item = (&'static str, &Instance)> {
    let set = change.new.values().filter(|instance| change.old.get(&instance.id) != Some(instance));
    let gone = change.old.values().filter(|instance| !change.new.contains_key(&instance.id));
    set.map(|instance| ("set", instance)).chain(gone.map(|instance| ("delete", instance)))
}

impl Provider for Consul {
    type Held = Held;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        // Filtering for a service that our node lacks keeps the response small.
        self.read_node(Some("consul")).await.map(drop)
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<Held>, Error> {
        let mut held = self.read_instances(None).await?;
        let mut has_unreadable_name = false;
        let absent: Vec<_> = wanted.iter().filter(|name| !held.contains_key(*name)).collect();
        let checks: Vec<_> = absent.iter().map(|name| self.may_read(service_of(name))).collect();
        let answers: Vec<_> = stream::iter(checks).buffered(CONCURRENT_CHECKS).try_collect().await?;
        for (name, is_readable) in absent.into_iter().zip(answers) {
            // A name that the token may not read is left out, so that `get` reports it.
            if is_readable {
                held.insert(name.clone(), Held::new());
            } else {
                has_unreadable_name = true;
            }
        }
        if has_unreadable_name && held.is_empty() {
            let message = "The ACL token may read none of the services. It needs write access to each.";
            return Err(Error::down(DnsReason::Unauthorized, message));
        }
        Ok(Listing::complete(held))
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        let service = service_of(name);
        let held = self.read_instances(Some(service)).await?.remove(name).unwrap_or_default();
        if held.is_empty() && !self.may_read(service).await? {
            let message = format!("The ACL token may not read the service {service}. It needs write access to it.");
            return Err(Error::rejected(message));
        }
        Ok(held)
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let Some(wanted) = wanted else {
            let mut remaining = held.clone();
            remaining.retain(|_, instance| !self.is_own(instance));
            return Ok((remaining != *held).then_some((Verb::Delete, remaining)));
        };
        for other in &wanted.other_providers {
            if held.values().filter_map(|instance| instance.meta.get(catalog::PROVIDER)).any(|name| **name == **other) {
                return Err(held_by(other));
            }
        }
        let verb = if held.is_empty() {
            Verb::Create
        } else if held.values().all(|instance| self.is_own(instance)) {
            Verb::Change
        } else {
            Verb::Adopt
        };
        let new = catalog::instances(&self.owner, &self.provider, name, &wanted.records);
        Ok((new != *held).then_some((verb, new)))
    }

    fn describe(name: &Name, held: &Held) -> Vec<String> {
        let line = |instance: &Instance| {
            let Instance { id, address, port, tags, .. } = instance;
            format!("{name} {address} port {port} tags [{}] id {id}", tags.join(", "))
        };
        held.values().map(line).collect()
    }

    fn request_share(change: &Change<Held>) -> f64 {
        edits(change).count() as f64 / MAX_OPERATIONS as f64
    }

    async fn apply(&mut self, changes: &mut [Change<Held>]) -> Result<(), Error> {
        let all_edits: Vec<_> = changes.iter().flat_map(edits).collect();
        for edits in all_edits.chunks(MAX_OPERATIONS) {
            let mut operations = Vec::new();
            if !self.node_exists {
                operations.push(self.node_operation("cas", &self.node));
            }
            let node = &self.node.node;
            operations.extend(edits.iter().map(|&(verb, object)| Operation::Service {
                verb,
                node,
                service: WithTenancy { object, tenancy: self.config.tenancy.clone() },
            }));
            self.transact(&operations).await?;
            self.node_exists = true;
        }
        Ok(())
    }

    async fn retire(&mut self) -> Result<(), Error> {
        // Deleting a node deletes its instances. A node with a custom name may be shared with others whose instances
        // the token cannot see, so only the default node is deleted. This cluster's other providers use that one too.
        let is_default = self.node.node == config::default_node_name(&self.owner);
        match self.read_node(None).await? {
            Some(found) if is_default && found.services.is_empty() && self.sees_all_services(&found).await? => {
                self.transact(&[self.node_operation("delete-cas", &found.node)]).await
            }
            _ => Ok(()),
        }
    }
}
