//! The objects that one entry of `spec.extra` names.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Hub,
    catalog::Table,
    sources::{Source, scope_of},
};
use crate::{
    api::ExtraObjects,
    controller::conditions::ConditionUpdate,
    edge::{
        item::Item,
        object::Id,
        resource,
        resource::{DESCRIPTION, Resource, TRUST_BUNDLE_VERSIONS, TRUST_BUNDLES},
    },
    k8s::{
        cache::Scope,
        cluster::{Call, Cluster},
        error::ApiError,
        kind,
        kind::Kind,
        selector::Selector,
    },
};

const FORBIDDEN: &str = "ExtraForbidden";
const UNKNOWN: &str = "ExtraUnknown";

/// How long a kind that cannot be read may hold up all else that its nodes need.
const PATIENCE: Duration = Duration::from_secs(8);
const DISCOVERY_PAUSE: Duration = Duration::from_secs(5);
/// For a kind that no one has asked for, and that the cluster does not serve.
const OPTIONAL_KIND_PAUSE: Duration = Duration::from_secs(300);

/// Every EdgeSync has these entries without naming them. It is no fault if the cluster does not serve them.
pub fn optional() -> [ExtraObjects; 3] {
    TRUST_BUNDLE_VERSIONS.map(|api_version| ExtraObjects {
        api_version: api_version.into(),
        kind: TRUST_BUNDLES.into(),
        selector: Some(Default::default()),
        ..ExtraObjects::default()
    })
}

/// Whether an object, or the kind that it describes, may be one that `rule` names. It needs no discovery.
pub fn may_name(rule: &ExtraObjects, id: &Id) -> bool {
    let resource = if id.is(&DESCRIPTION) { id.name().replace(':', "/") } else { id.resource().into() };
    let is_named =
        |kind: &Kind| [&kind.name, &kind.plural].iter().any(|name| name.eq_ignore_ascii_case(rule.kind.trim()));
    resource.rsplit_once('/').is_some_and(|(api_version, _)| api_version.eq_ignore_ascii_case(rule.api_version.trim()))
        && resource::built_in_kind(&resource).is_none_or(is_named)
}

pub enum Outcome {
    Served,
    Refused(ConditionUpdate),
    /// Its objects are not known, and its nodes can wait no longer.
    Unread(ConditionUpdate),
}

#[derive(Clone, PartialEq)]
enum State {
    /// Not known yet, which is not the same as empty.
    Pending,
    /// Not known yet, and the last attempt to learn it failed.
    Failing(ApiError),
    Served,
    Failed(ConditionUpdate),
}

pub struct Extra {
    pub rule: ExtraObjects,
    pub table: Table,
    state: watch::Receiver<State>,
    /// Since when the rest of the cluster has been answering.
    pub waiting_since: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Extra {
    pub fn start(hub: Arc<Hub>, rule: ExtraObjects, table: Table) -> Self {
        hub.graph.lock().catalog.open(table);
        let (sender, state) = watch::channel(State::Pending);
        let task = AbortOnDropHandle::new(tokio::spawn(follow(hub, rule.clone(), table, sender)));
        Self { rule, table, state, waiting_since: Instant::now(), _task: task }
    }

    /// `None` while its nodes are to wait for it.
    pub fn outcome(&self) -> Option<Outcome> {
        let cause = match &*self.state.borrow() {
            State::Served => return Some(Outcome::Served),
            // A lost right or a deleted CRD says nothing about the objects that the nodes have.
            State::Failed(verdict)
                if [FORBIDDEN, UNKNOWN].contains(&verdict.reason) && !optional().contains(&self.rule) =>
            {
                return Some(Outcome::Unread(verdict.clone()));
            }
            State::Failed(verdict) => return Some(Outcome::Refused(verdict.clone())),
            _ if self.waiting_since.elapsed() <= PATIENCE => return None,
            State::Failing(ApiError::Throttled { .. }) => "the API server answers 429".into(),
            State::Failing(error) => error.to_string(),
            State::Pending => "no whole answer yet".into(),
        };
        let ExtraObjects { api_version, kind, .. } = &self.rule;
        let why = format!("{kind} in {api_version} cannot be read ({cause}). Mend that API, or spec.extra.");
        Some(Outcome::Unread(ConditionUpdate::new_false("ExtraUnavailable", why)))
    }
}

async fn follow(hub: Arc<Hub>, rule: ExtraObjects, table: Table, state: watch::Sender<State>) {
    let set = |new: State| {
        state.send_replace(new);
        hub.work.notify_one();
    };
    let (resource, selector) = loop {
        match resolve(&hub.operator.cluster, &rule).await {
            Ok(resolved) => break resolved,
            Err(state) => {
                let is_not_served = matches!(state, State::Failed(_)) && optional().contains(&rule);
                set(state);
                tokio::time::sleep(if is_not_served { OPTIONAL_KIND_PAUSE } else { DISCOVERY_PAUSE }).await;
            }
        }
    };
    let kind = resource.kind();
    let namespace = rule.namespace.filter(|_| resource.namespaced);
    // A built-in kind shares the watch that there is. For another, a Role in the one namespace is enough.
    let is_built_in = resource::built_in_kind(&resource.name()).is_some();
    let scope = if is_built_in { scope_of(&kind) } else { Scope::all(&kind).in_namespace(namespace.as_deref()) };
    let source = Source::start(&hub, table, &kind, scope, {
        let kind = kind.clone();
        move |key, json| {
            let is_named = namespace.as_deref().is_none_or(|namespace| *namespace == *key.namespace)
                && rule.name.as_deref().is_none_or(|name| *name == *key.name);
            let item = is_named.then(|| Item::decode(&kind, json)).transpose()?;
            Ok(item.filter(|item| selector.matches(&item.object.labels())))
        }
    });
    let mut trouble = source.cache.last_error();
    loop {
        let is_synced = source.cache.is_synced();
        if let Some((id, description)) = resource.description().filter(|_| is_synced && !is_built_in) {
            hub.graph.lock().put(table, &id, Some(Arc::new(description.into())));
        }
        match trouble.borrow_and_update().clone() {
            Some(ApiError::Forbidden(_)) => set(State::Failed(forbidden(&kind))),
            Some(ApiError::KindMissing(_)) => set(State::Failed(unknown(&kind.api_version, &kind.name))),
            _ if is_synced => set(State::Served),
            Some(error) => set(State::Failing(error)),
            None => {}
        }
        tokio::select! {
            _ = trouble.changed() => {}
            () = source.cache.synced(), if !is_synced => {}
        }
    }
}

async fn resolve(cluster: &Cluster, rule: &ExtraObjects) -> Result<(Resource, Selector), State> {
    let selector = Selector::new(rule.selector.as_ref())
        .map_err(|why| State::Failed(ConditionUpdate::new_false("Invalid", why)))?;
    let api_version = rule.api_version.trim().to_lowercase();
    let missing = || State::Failed(unknown(&rule.api_version, &rule.kind));
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
    };
    let path = match api_version.split_once('/') {
        None if is_word(&api_version) => format!("/api/{api_version}"),
        Some((group, version)) if is_word(group) && is_word(version) => format!("/apis/{api_version}"),
        _ => return Err(missing()),
    };
    let listed: APIResourceList = match cluster.call(Call::get(&kind::CONFIG_MAP, path)).await {
        Ok(json) => serde_json::from_str(&json).map_err(|_| missing())?,
        Err(ApiError::KindMissing(_) | ApiError::NotFound(_)) => return Err(missing()),
        Err(error) => return Err(State::Failing(error)),
    };
    let found = listed.resources.into_iter().find(|resource| {
        [&resource.kind, &resource.name].iter().any(|name| name.eq_ignore_ascii_case(rule.kind.trim()))
            && !resource.name.contains('/')
            && resource.verbs.iter().any(|verb| verb == "watch")
    });
    let found = found.ok_or_else(missing)?;
    // The schema refuses the plain spellings. This check is on what would really be read.
    if kind::group_of(&api_version).is_empty() && found.name == kind::SECRET.plural {
        let why = "spec.extra names Secrets, but a node gets only those that its pods refer to. Mount them in a pod.";
        return Err(State::Failed(ConditionUpdate::new_false("ExtraRefused", why)));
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

fn unknown(api_version: &str, kind: &str) -> ConditionUpdate {
    let why = format!("The cluster has no kind {kind} in {api_version} to watch. Install its CRD, or mend spec.extra.");
    ConditionUpdate::new_false(UNKNOWN, why)
}

fn forbidden(kind: &Kind) -> ConditionUpdate {
    let role = format!("moorline-extra-{}", kind.plural);
    let why = format!(
        "The operator may not read {kind}, which spec.extra names. Run `kubectl create clusterrole {role} \
         --verb=get,list,watch --resource={kind}`, and bind that role to the service account moorline-operator."
    );
    ConditionUpdate::new_false(FORBIDDEN, why)
}
