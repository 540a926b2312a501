//! Service-account tokens for this node's pods, fetched ahead and kept, since the kubelet forgets its own at a reboot.

use std::collections::BTreeSet;

use http::Method;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Node,
    overrides::own_pods,
    store::{Note, Store},
    upstream::Reach,
};
use crate::{
    controller::queue::backoff,
    edge::{
        object::{elements, is_finished, text},
        references::is_mirror,
        resource::SERVICE_ACCOUNT,
    },
    k8s::{
        cluster::Call,
        error::{ApiError, ErrorClass},
        key::ObjectKey,
    },
    util::jitter::jittered,
};

const DEFAULT_SECONDS: i64 = 3600;

/// What a token is for. Equal purposes may share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Purpose {
    pub account: ObjectKey,
    pub pod: String,
    pub pod_uid: String,
    pub audiences: Vec<String>,
    pub seconds: i64,
}

impl Purpose {
    /// `None` for a token that is not bound to a pod.
    pub fn new(account: ObjectKey, spec: TokenRequestSpec) -> Option<Self> {
        let pod = spec.bound_object_ref.filter(|bound| bound.kind.as_deref() == Some("Pod"))?;
        let audiences = spec.audiences;
        let seconds = spec.expiration_seconds.unwrap_or(DEFAULT_SECONDS);
        Some(Self { account, pod: pod.name?, pod_uid: pod.uid?, audiences, seconds })
    }

    pub fn spec(&self) -> TokenRequestSpec {
        let pod = BoundObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            name: Some(self.pod.clone()),
            uid: Some(self.pod_uid.clone()),
        };
        TokenRequestSpec {
            audiences: self.audiences.clone(),
            bound_object_ref: Some(pod),
            expiration_seconds: Some(self.seconds),
        }
    }

    /// What the kubelet will ask for when it starts a pod.
    fn all_of(pod: &Value) -> impl Iterator<Item = Self> {
        let metadata = &pod["metadata"];
        let will_run = !is_mirror(pod) && !is_finished(&pod["status"]) && metadata["deletionTimestamp"].is_null();
        let sources = elements(&pod["spec"]["volumes"]).flat_map(|volume| elements(&volume["projected"]["sources"]));
        sources.map(|source| &source["serviceAccountToken"]).filter(move |token| will_run && token.is_object()).map(
            |token| Self {
                account: ObjectKey::new(text(&metadata["namespace"]), text(&pod["spec"]["serviceAccountName"])),
                pod: text(&metadata["name"]).into(),
                pod_uid: text(&metadata["uid"]).into(),
                audiences: token["audience"]
                    .as_str()
                    .filter(|set| !set.is_empty())
                    .map(Into::into)
                    .into_iter()
                    .collect(),
                seconds: token["expirationSeconds"].as_i64().unwrap_or(DEFAULT_SECONDS),
            },
        )
    }
}

pub struct Tokens(Mutex<Vec<(Purpose, String)>>);

impl Tokens {
    pub fn load(store: &Store) -> Self {
        Self(Mutex::new(store.note(Note::Tokens).and_then(|note| serde_json::from_str(&note).ok()).unwrap_or_default()))
    }

    /// Whatever its age: only the API server can judge that, and it cannot be asked.
    pub fn get(&self, purpose: &Purpose) -> Option<String> {
        self.0.lock().iter().find(|(saved, _)| saved == purpose).map(|(_, token)| token.clone())
    }

    /// Keeps the token in the API server's answer.
    pub fn put(&self, store: &Store, purpose: Purpose, answer: &[u8]) {
        let issued = serde_json::from_slice::<TokenRequest>(answer).ok().and_then(|answer| answer.status);
        if let Some(token) = issued.map(|status| status.token).filter(|_| store.view().is_whole()) {
            self.edit(store, |tokens| {
                tokens.retain(|(saved, _)| *saved != purpose);
                tokens.push((purpose, token));
            });
        }
    }

    fn edit(&self, store: &Store, edit: impl FnOnce(&mut Vec<(Purpose, String)>)) {
        let mut tokens = self.0.lock();
        edit(&mut tokens);
        store.set_note(Note::Tokens, serde_json::to_string(&*tokens).unwrap_or_default());
    }
}

pub async fn keep(node: &Node) {
    let (mut changes, mut failures) = (node.store.changes_of_own_pods(), 0);
    loop {
        let (mut uids, mut wanted) = (BTreeSet::new(), Vec::new());
        node.store.with_objects(|objects| {
            for (_, pod) in own_pods(objects, &node.name) {
                uids.insert(text(&pod["metadata"]["uid"]).to_owned());
                wanted.extend(Purpose::all_of(&pod));
            }
        });
        node.tokens.edit(&node.store, |tokens| tokens.retain(|(purpose, _)| uids.contains(&purpose.pod_uid)));
        let mut is_complete = true;
        for purpose in wanted.into_iter().filter(|purpose| node.tokens.get(purpose).is_none()) {
            is_complete &= !node.upstream.is(Reach::Down) && fetch(node, purpose).await.is_ok();
        }
        failures = if is_complete { 0 } else { failures + 1 };
        let retry = async {
            tokio::time::sleep(jittered(backoff(ErrorClass::Transient, failures))).await;
            node.upstream.until(|reach| reach == Reach::Up).await;
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = retry, if !is_complete => {}
        }
    }
}

async fn fetch(node: &Node, purpose: Purpose) -> Result<(), ApiError> {
    let request = TokenRequest { spec: purpose.spec(), ..TokenRequest::default() };
    let path = SERVICE_ACCOUNT.object_path(&purpose.account) + "/token";
    let answer = node.upstream.cluster().call(Call::with_body(&SERVICE_ACCOUNT, Method::POST, path, &request)?).await;
    let answer = answer.inspect_err(|error| tracing::debug!("cannot get a token for {}: {error}", purpose.pod))?;
    node.tokens.put(&node.store, purpose, answer.as_bytes());
    Ok(())
}
