//! Discovers the kind that one entry of `spec.extra` names, and watches its objects.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Hub,
    catalog::Table,
    readiness::Ready,
    sources::{Source, scope_of},
};
use crate::{
    api::{ExtraObjects, reasons::edge::EdgeSyncReason as Reason},
    edge::{
        item::Item,
        pod_access::Collection,
        resource::{self, Resource, TRUST_BUNDLE_VERSIONS, TRUST_BUNDLES},
    },
    k8s::{
        cache::Scope,
        cluster::Cluster,
        error::ApiError,
        kind::{self, Kind},
        selector::Selector,
    },
};

/// For how long an unreadable kind may hold up everything else that its nodes need.
const SYNC_TIMEOUT: Duration = Duration::from_secs(8);
const DISCOVERY_RETRY: Duration = Duration::from_secs(5);
/// For an implicit entry whose kind the cluster does not serve.
const IMPLICIT_DISCOVERY_RETRY: Duration = Duration::from_secs(300);

/// Every EdgeSync has these entries without listing them. It is no error if the cluster does not serve them.
pub fn implicit_entries() -> [ExtraObjects; 3] {
    TRUST_BUNDLE_VERSIONS.map(|api_version| ExtraObjects {
        api_version: api_version.into(),
        kind: TRUST_BUNDLES.into(),
        selector: Some(Default::default()),
        ..ExtraObjects::default()
    })
}

pub enum Outcome {
    /// The entry has all objects of this collection, unless it names one or has a selector.
    Served(Collection),
    /// The entry yields no objects.
    Rejected(Ready),
    /// The entry's objects are unknown, so nodes keep the ones that they have.
    Unreadable(Ready),
}

#[derive(Clone, PartialEq)]
enum State {
    /// The objects are not known yet, which is not the same as there being none.
    Pending,
    /// Still pending, and the last attempt failed.
    Retrying(ApiError),
    Served(Collection),
    Failed(Ready),
}

pub struct ExtraSource {
    pub entry: ExtraObjects,
    pub table: Table,
    /// The start of [`SYNC_TIMEOUT`].
    pub waiting_since: Instant,
    state: watch::Receiver<State>,
    _task: AbortOnDropHandle<()>,
}

impl ExtraSource {
    pub fn start(hub: Arc<Hub>, entry: ExtraObjects, table: Table) -> Self {
        hub.graph.lock().catalog.create_table(table);
        let (sender, state) = watch::channel(State::Pending);
        let task = AbortOnDropHandle::new(tokio::spawn(discover_and_watch(hub, entry.clone(), table, sender)));
        Self { entry, table, waiting_since: Instant::now(), state, _task: task }
    }

    /// `None` while the nodes should wait for this entry.
    pub fn outcome(&self) -> Option<Outcome> {
        let cause = match &*self.state.borrow() {
            State::Served(collection) => return Some(Outcome::Served(collection.clone())),
            // A lost permission or a deleted CRD says nothing about the objects that the nodes have.
            State::Failed(failure @ Ready { reason: Reason::ExtraForbidden | Reason::ExtraUnknown, .. })
                if !implicit_entries().contains(&self.entry) =>
            {
                return Some(Outcome::Unreadable(failure.clone()));
            }
            State::Failed(failure) => return Some(Outcome::Rejected(failure.clone())),
            _ if self.waiting_since.elapsed() <= SYNC_TIMEOUT => return None,
            State::Retrying(ApiError::Throttled { .. }) => "the API server answers 429".into(),
            State::Retrying(error) => error.to_string(),
            State::Pending => "the list has not finished".into(),
        };
        let ExtraObjects { api_version, kind, .. } = &self.entry;
        let message = format!("{kind} in {api_version} cannot be read ({cause}). Fix that API, or spec.extra.");
        Some(Outcome::Unreadable(Ready::new_false(Reason::ExtraUnavailable, message)))
    }
}

async fn discover_and_watch(hub: Arc<Hub>, entry: ExtraObjects, table: Table, state: watch::Sender<State>) {
    let set = |new: State| {
        state.send_replace(new);
        hub.wake_graph_builder.notify_one();
    };
    let (resource, selector) = loop {
        match discover(&hub.operator.cluster, &entry).await {
            Ok(resolved) => break resolved,
            Err(state) => {
                let is_not_served = matches!(state, State::Failed(_)) && implicit_entries().contains(&entry);
                set(state);
                tokio::time::sleep(if is_not_served { IMPLICIT_DISCOVERY_RETRY } else { DISCOVERY_RETRY }).await;
            }
        }
    };
    let kind = resource.kind();
    let namespace = if resource.namespaced { entry.namespace } else { None };
    let collection = Collection { resource: resource.name(), namespace: namespace.clone() };
    // A built-in kind shares the existing watch. Another kind is watched in its namespace, so a Role is enough.
    let is_built_in = resource::built_in_kind(&resource.name()).is_some();
    let scope = if is_built_in { scope_of(&kind) } else { Scope::all(&kind).in_namespace(namespace.as_deref()) };
    let source = Source::start(&hub, table, &kind, scope, {
        let kind = kind.clone();
        move |key, json| {
            let is_named = namespace.as_deref().is_none_or(|namespace| *namespace == *key.namespace)
                && entry.name.as_deref().is_none_or(|name| *name == *key.name);
            if !is_named {
                return Ok(None);
            }
            let item = Item::decode(&kind, json)?;
            Ok(selector.matches(&item.object.labels()).then_some(item))
        }
    });
    let mut last_error = source.cache.last_error();
    loop {
        let is_synced = source.cache.is_synced();
        if is_synced
            && !is_built_in
            && let Some((id, description)) = resource.description()
        {
            hub.graph.lock().put(table, &id, Some(Arc::new(description.into())));
        }
        match last_error.borrow_and_update().clone() {
            Some(ApiError::Forbidden(_)) => set(State::Failed(forbidden(&kind))),
            Some(ApiError::KindMissing(_)) => set(State::Failed(unknown(&kind.api_version, &kind.name))),
            _ if is_synced => set(State::Served(collection.clone())),
            Some(error) => set(State::Retrying(error)),
            None => {}
        }
        tokio::select! {
            _ = last_error.changed() => {}
            () = source.cache.synced(), if !is_synced => {}
        }
    }
}

/// Looks the entry's kind up in the API server's discovery.
async fn discover(cluster: &Cluster, entry: &ExtraObjects) -> Result<(Resource, Selector), State> {
    let selector = Selector::new(entry.selector.as_ref())
        .map_err(|message| State::Failed(Ready::new_false(Reason::Invalid, message)))?;
    let api_version = entry.api_version.trim().to_lowercase();
    let missing = || State::Failed(unknown(&entry.api_version, &entry.kind));
    let is_path_segment = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
    };
    let path = match api_version.split_once('/') {
        None if is_path_segment(&api_version) => format!("/api/{api_version}"),
        Some((group, version)) if is_path_segment(group) && is_path_segment(version) => format!("/apis/{api_version}"),
        _ => return Err(missing()),
    };
    let listed: APIResourceList = match cluster.get_path(&kind::CONFIG_MAP, &path).await {
        Ok(json) => serde_json::from_str(&json).map_err(|_| missing())?,
        Err(ApiError::KindMissing(_) | ApiError::NotFound(_)) => return Err(missing()),
        Err(error) => return Err(State::Retrying(error)),
    };
    let found = listed.resources.into_iter().find(|resource| {
        [&resource.kind, &resource.name].iter().any(|name| name.eq_ignore_ascii_case(entry.kind.trim()))
            && !resource.name.contains('/')
            && resource.verbs.iter().any(|verb| verb == "watch")
    });
    let found = found.ok_or_else(missing)?;
    // The CRD's schema rejects the obvious spellings of Secret. This checks the resource that would really be read.
    if kind::group_of(&api_version).is_empty() && found.name == kind::SECRET.plural {
        let message =
            "spec.extra names Secrets, but a node gets only those that its pods refer to. Mount them in a pod.";
        return Err(State::Failed(Ready::new_false(Reason::ExtraRefused, message)));
    }
    let resource = Resource {
        group_version: api_version,
        object_kind: found.kind,
        plural: found.name,
        namespaced: found.namespaced,
        short_names: found.short_names.unwrap_or_default(),
    };
    Ok((resource, selector))
}

fn unknown(api_version: &str, kind: &str) -> Ready {
    let message =
        format!("The cluster has no kind {kind} in {api_version} to watch. Install its CRD, or fix spec.extra.");
    Ready::new_false(Reason::ExtraUnknown, message)
}

fn forbidden(kind: &Kind) -> Ready {
    let role = format!("moorline-extra-{}", kind.plural);
    let message = format!(
        "The operator may not read {kind}, which spec.extra names. Run `kubectl create clusterrole {role} \
         --verb=get,list,watch --resource={kind}`, and bind that role to the service account moorline-operator."
    );
    Ready::new_false(Reason::ExtraForbidden, message)
}
