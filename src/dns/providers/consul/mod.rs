//! Service instances in a Consul catalog, all on one node that no agent runs, so that anti-entropy leaves them be.

mod catalog;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use catalog::{Instance, Node, NodeServices, Operation};
use http::{HeaderValue, Method, Request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Change, Error, Planned, Provider, Setup, Survey, Verb,
    http::{HttpClient, TlsFiles, base_url, excerpt},
    invalid,
};
use crate::{
    api::{ConsulProvider, reasons::dns::DnsReason},
    dns::{model::DesiredRecords, name::Name, records::ProviderError},
};

/// Consul before 1.14 takes 64 operations in a transaction, and one is kept for the node.
const MAX_OPERATIONS: usize = 63;

/// The instances of one service that are ours or may be adopted, by ID.
type Held = BTreeMap<String, Instance>;

#[derive(Clone)]
pub struct Consul {
    http: HttpClient,
    url: String,
    token: Option<HeaderValue>,
    node: Node,
    node_exists: bool,
    owner: String,
    provider: String,
    adoptable: Vec<String>,
}

impl Consul {
    pub fn new(spec: &ConsulProvider, setup: &Setup) -> Result<Self, ProviderError> {
        let Setup { secrets, owner, provider, .. } = setup;
        let mut tls = TlsFiles::default();
        if let Some(secret) = &spec.tls_secret_ref {
            tls.ca = secrets.optional(&secret.name, "ca.crt")?;
            if let Some(certificate) = secrets.optional(&secret.name, "tls.crt")? {
                tls.certificate_and_key = Some((certificate, secrets.required(&secret.name, "tls.key")?));
            }
        }
        let (scheme, port) = if spec.tls_secret_ref.is_some() { ("https", 8501) } else { ("http", 8500) };
        let token = spec.token_secret_ref.as_ref().map(|reference| {
            HeaderValue::from_bytes(secrets.value(reference)?)
                .map_err(|_| invalid("The ACL token holds characters that no token has. Store only its SecretID."))
        });
        let name = match spec.node_name.trim() {
            "" => format!("moorline-{owner}"),
            name => name.into(),
        };
        let node = Node { node: name, address: "127.0.0.1".into(), meta: catalog::marked([]), modify_index: 0 };
        Ok(Self {
            url: base_url(&spec.address, scheme, Some(port))?,
            http: HttpClient::new(&tls)?,
            token: token.transpose()?,
            node,
            node_exists: false,
            owner: (*owner).into(),
            provider: provider.name.to_string(),
            adoptable: provider.spec.adopt.iter().flat_map(|adopt| &adopt.owners).map(|id| id.trim().into()).collect(),
        })
    }

    async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes, Error> {
        let mut request = Request::builder().method(method).uri(format!("{}/v1/{path}", self.url));
        if let Some(token) = &self.token {
            request = request.header("x-consul-token", token);
        }
        let request = request.body(body.into()).map_err(|error| Error::rejected(error.to_string()))?;
        let (head, answer) = self.http.send(request).await?.into_parts();
        let needs = || format!("It needs write access to the node {} and to each service.", self.node.node);
        match head.status.as_u16() {
            200 => Ok(answer),
            401 | 403 => {
                Err(Error::down(DnsReason::Unauthorized, format!("Consul refuses the ACL token. {}", needs())))
            }
            409 => {
                let rollback: catalog::Rollback = serde_json::from_slice(&answer).unwrap_or_default();
                let said = rollback.errors.first().map(|cause| excerpt(cause.what.as_bytes())).unwrap_or_default();
                Err(Error::rejected(match said.contains("Permission denied") {
                    true => format!("The ACL token may not make this change. {}", needs()),
                    false => format!("Consul refuses the change: {said}"),
                }))
            }
            413 => Err(Error::rejected("The change is too large for Consul. Use fewer or shorter tags.")),
            _ => Err(Error::down(
                DnsReason::Unreachable,
                format!(
                    "{} answers {}: {}. Check consul.address, and Consul.",
                    self.url,
                    head.status,
                    excerpt(&answer)
                ),
            )),
        }
    }

    /// Our node, with the instances of one service or of all. The names of services need no quoting.
    async fn read(&mut self, service: Option<&str>) -> Result<Option<NodeServices>, Error> {
        let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let filter = service.map(|service| format!("&filter={}", encoded(&format!("Service == \"{service}\""))));
        let path = format!("catalog/node/{}?consistent{}", encoded(&self.node.node), filter.unwrap_or_default());
        let found: Option<NodeServices> = serde_json::from_slice(&self.call(Method::GET, &path, Vec::new()).await?)
            .map_err(|_| Error::down(DnsReason::Unreachable, "The answer is not Consul's. Check consul.address."))?;
        if found.as_ref().is_some_and(|found| !catalog::is_marked(&found.node.meta)) {
            let cure = "An agent would remove the instances there, so choose another consul.nodeName.";
            return Err(Error::down(
                DnsReason::Conflict,
                format!("The Consul node {} is not Moorline's. {cure}", self.node.node),
            ));
        }
        if std::mem::replace(&mut self.node_exists, found.is_some()) && found.is_none() {
            return Err(Error::down(
                DnsReason::Unreachable,
                "Consul has lost Moorline's node. It is being filled again.",
            ));
        }
        Ok(found)
    }

    /// By the name that they stand for.
    async fn instances(&mut self, service: Option<&str>) -> Result<HashMap<Name, Held>, Error> {
        let mut held = HashMap::<_, Held>::new();
        for (id, instance) in self.read(service).await?.into_iter().flat_map(|found| found.services) {
            let owner = instance.meta.get(catalog::OWNER).filter(|_| catalog::is_marked(&instance.meta));
            let name = instance.meta.get(catalog::NAME).and_then(|name| Name::parse(name).ok());
            if let Some(name) =
                name.filter(|_| owner.is_some_and(|id| *id == self.owner || self.adoptable.contains(id)))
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

/// Additions come first, so that a service that needs several transactions is never empty.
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
        self.read(Some("consul")).await.map(drop)
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Survey<Held>, Error> {
        let mut held = self.instances(None).await?;
        for name in wanted {
            held.entry(name.clone()).or_default();
        }
        Ok(Survey { held, remark: String::new() })
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        Ok(self.instances(name.split('.').next()).await?.remove(name).unwrap_or_default())
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let marks = |rival: &str| {
            held.values().any(|instance| instance.meta.get(catalog::PROVIDER).is_some_and(|p| p == rival))
        };
        if let Some(rival) = wanted.iter().flat_map(|wanted| &wanted.other_providers).find(|rival| marks(rival)) {
            return Err(super::held_by(rival));
        }
        let mut new = held.clone();
        match wanted {
            Some(wanted) => new = catalog::instances(&self.owner, &self.provider, name, &wanted.records),
            None => new.retain(|_, instance| !self.is_own(instance)),
        }
        let verb = match wanted {
            None => Verb::Delete,
            Some(_) if held.is_empty() => Verb::Create,
            Some(_) if held.values().all(|instance| self.is_own(instance)) => Verb::Change,
            Some(_) => Verb::Adopt,
        };
        Ok((new != *held).then_some((verb, new)))
    }

    fn describe(name: &Name, held: &Held) -> Vec<String> {
        let line = |instance: &Instance| {
            let Instance { id, address, port, tags, .. } = instance;
            format!("{name} {address} port {port} tags [{}] id {id}", tags.join(", "))
        };
        held.values().map(line).collect()
    }

    fn load(change: &Change<Held>) -> f64 {
        edits(change).count() as f64 / MAX_OPERATIONS as f64
    }

    async fn apply(&mut self, changes: &[Change<Held>]) -> Result<(), Error> {
        for edits in changes.iter().flat_map(edits).collect::<Vec<_>>().chunks(MAX_OPERATIONS) {
            let node = (!self.node_exists).then_some(Operation::Node { verb: "cas", node: &self.node });
            let services =
                edits.iter().map(|(verb, service)| Operation::Service { verb, node: &self.node.node, service });
            self.transact(&node.into_iter().chain(services).collect::<Vec<_>>()).await?;
            self.node_exists = true;
        }
        Ok(())
    }

    async fn retire(&mut self) -> Result<(), Error> {
        // Deleting a node deletes its instances, and a token may not see those of others on a node that is shared.
        let is_default = self.node.node == format!("moorline-{}", self.owner);
        match self.read(None).await?.filter(|found| is_default && found.services.is_empty()) {
            Some(found) => self.transact(&[Operation::Node { verb: "delete-cas", node: &found.node }]).await,
            None => Ok(()),
        }
    }
}
