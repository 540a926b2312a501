//! Fetches and saves the service-account tokens of this node's pods.
//!
//! The kubelet keeps tokens only in memory, so without these it could start no pod after a reboot while offline.

use std::collections::BTreeSet;

use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Node,
    objects::own_pods,
    store::{Note, Store},
    upstream::Connectivity,
};
use crate::{
    controller::queue::backoff,
    edge::{
        object::{elements, is_finished, text},
        references::is_mirror,
        resource::SERVICE_ACCOUNT,
    },
    k8s::{
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        request::ApiRequest,
    },
    util::jitter::jittered,
};

const DEFAULT_EXPIRATION_SECONDS: i64 = 3600;

/// What a TokenRequest asks for. Requests with equal keys can share a token. The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenKey {
    account: ObjectKey,
    pod: String,
    pod_uid: String,
    audiences: Vec<String>,
    seconds: i64,
}

impl TokenKey {
    /// `None` for a token that is not bound to a pod.
    pub fn new(account: ObjectKey, spec: TokenRequestSpec) -> Option<Self> {
        let pod = spec.bound_object_ref.filter(|bound| bound.kind.as_deref() == Some("Pod"))?;
        let seconds = spec.expiration_seconds.unwrap_or(DEFAULT_EXPIRATION_SECONDS);
        Some(Self { account, pod: pod.name?, pod_uid: pod.uid?, audiences: spec.audiences, seconds })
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

    /// The tokens that the kubelet will ask for when it starts this pod.
    fn needed_by(pod: &Value) -> Vec<Self> {
        let metadata = &pod["metadata"];
        if is_mirror(pod) || is_finished(&pod["status"]) || !metadata["deletionTimestamp"].is_null() {
            return Vec::new();
        }
        let sources = elements(&pod["spec"]["volumes"]).flat_map(|volume| elements(&volume["projected"]["sources"]));
        let projections = sources.map(|source| &source["serviceAccountToken"]).filter(|token| token.is_object());
        let key = |projection: &Value| Self {
            account: ObjectKey::new(text(&metadata["namespace"]), text(&pod["spec"]["serviceAccountName"])),
            pod: text(&metadata["name"]).into(),
            pod_uid: text(&metadata["uid"]).into(),
            audiences: match text(&projection["audience"]) {
                "" => Vec::new(),
                audience => vec![audience.into()],
            },
            seconds: projection["expirationSeconds"].as_i64().unwrap_or(DEFAULT_EXPIRATION_SECONDS),
        };
        projections.map(key).collect()
    }
}

pub struct TokenCache(Mutex<Vec<(TokenKey, String)>>);

impl TokenCache {
    pub fn load(store: &Store) -> Self {
        Self(Mutex::new(store.note(Note::Tokens).and_then(|note| serde_json::from_str(&note).ok()).unwrap_or_default()))
    }

    /// Returns an expired token too: the pod needs one to start, and only the API server checks the expiry.
    pub fn get(&self, key: &TokenKey) -> Option<String> {
        self.0.lock().iter().find(|(saved, _)| saved == key).map(|(_, token)| token.clone())
    }

    /// Saves the token in the API server's response to a TokenRequest. A node without a copy saves none.
    pub fn save(&self, store: &Store, key: TokenKey, response: &[u8]) {
        if let Ok(TokenRequest { status: Some(status), .. }) = serde_json::from_slice(response)
            && store.has_copy()
        {
            self.edit(store, |tokens| {
                tokens.retain(|(saved, _)| *saved != key);
                tokens.push((key, status.token));
            });
        }
    }

    fn edit(&self, store: &Store, edit: impl FnOnce(&mut Vec<(TokenKey, String)>)) {
        let mut tokens = self.0.lock();
        edit(&mut tokens);
        store.set_note(Note::Tokens, serde_json::to_string(&*tokens).unwrap_or_default());
    }
}

/// Whenever the node's pods change, fetches the tokens that are missing and drops those of deleted pods.
pub async fn run_prefetcher(node: &Node) {
    let (mut changes, mut failures) = (node.store.own_pod_changes(), 0);
    loop {
        let (mut pod_uids, mut needed) = (BTreeSet::new(), Vec::new());
        node.store.with_objects(|objects| {
            for (_, pod) in own_pods(objects, &node.name) {
                pod_uids.insert(text(&pod["metadata"]["uid"]).to_owned());
                needed.extend(TokenKey::needed_by(&pod));
            }
        });
        node.tokens.edit(&node.store, |tokens| tokens.retain(|(key, _)| pod_uids.contains(&key.pod_uid)));
        let mut has_all = true;
        for key in needed.into_iter().filter(|key| node.tokens.get(key).is_none()) {
            if node.upstream.is(Connectivity::Down) || fetch(node, key).await.is_err() {
                has_all = false;
            }
        }
        failures = if has_all { 0 } else { failures + 1 };
        let retry = async {
            tokio::time::sleep(jittered(backoff(ErrorClass::Transient, failures))).await;
            node.upstream.wait_for(Connectivity::Up).await;
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = retry, if !has_all => {}
        }
    }
}

async fn fetch(node: &Node, key: TokenKey) -> Result<(), ApiError> {
    let request = TokenRequest { spec: key.spec(), ..TokenRequest::default() };
    let request = ApiRequest::create_subresource(&SERVICE_ACCOUNT, &key.account, "token", &request)?;
    let response = node.upstream.cluster().call(request).await;
    let response = response.inspect_err(|error| tracing::debug!(pod = key.pod, %error, "cannot get a token"))?;
    node.tokens.save(&node.store, key, response.as_bytes());
    Ok(())
}
