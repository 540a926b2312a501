//! Fetches and saves the service-account tokens of this node's pods.
//!
//! The kubelet keeps tokens only in memory, so without these it could start no pod after a reboot while offline.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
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
/// A pod may still present a token that the kubelet has since replaced, which it does every 48 minutes.
const REPLACED_TOKENS_PER_POD: usize = 8;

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
    pub fn needed_by(pod: &Value) -> Vec<Self> {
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

/// The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Replaced {
    /// By pod UID, the digests of the tokens for the API server that were replaced, the latest last.
    digests: BTreeMap<String, Vec<String>>,
}

#[derive(Default)]
struct Tokens {
    latest: Vec<(TokenKey, String)>,
    replaced: Replaced,
}

impl Tokens {
    /// A token that names no audience is for the API server, and so shows which audiences that server has.
    fn is_for_api_server(&self, key: &TokenKey) -> bool {
        let mut defaults = self.latest.iter().filter(|(key, _)| key.audiences.is_empty());
        key.audiences.is_empty()
            || defaults
                .next()
                .and_then(|(_, token)| audiences_in(token))
                .is_some_and(|of_server| key.audiences.iter().any(|audience| of_server.contains(audience)))
    }
}

/// The token came from the API server, so its signature needs no check.
fn audiences_in(token: &str) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct Claims {
        aud: Vec<String>,
    }
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Claims>(&claims).ok().map(|claims| claims.aud)
}

fn digest_of(token: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, token.as_bytes()))
}

/// The pod that a token was fetched for.
pub struct TokenOwner {
    pub account: ObjectKey,
    pub pod: String,
    pub pod_uid: String,
}

pub struct TokenCache(Mutex<Tokens>);

impl TokenCache {
    pub fn load(store: &Store) -> Self {
        Self(Mutex::new(Tokens {
            latest: store.json_note(Note::Tokens),
            replaced: store.json_note(Note::TokenDigests),
        }))
    }

    /// Returns an expired token too: the pod needs one to start, and only the API server checks the expiry.
    pub fn get(&self, key: &TokenKey) -> Option<String> {
        self.0.lock().latest.iter().find(|(saved, _)| saved == key).map(|(_, token)| token.clone())
    }

    /// `None` unless this node has fetched the token, and the token is meant for the API server.
    pub fn owner_of(&self, token: &str) -> Option<TokenOwner> {
        let (digest, tokens) = (digest_of(token), self.0.lock());
        let was_replaced =
            |key: &TokenKey| tokens.replaced.digests.get(&key.pod_uid).is_some_and(|digests| digests.contains(&digest));
        let is_latest = |key, latest| digest_of(latest) == digest && tokens.is_for_api_server(key);
        let (key, _) = tokens.latest.iter().find(|(key, latest)| was_replaced(key) || is_latest(key, latest))?;
        Some(TokenOwner { account: key.account.clone(), pod: key.pod.clone(), pod_uid: key.pod_uid.clone() })
    }

    /// Saves the token in the API server's response to a TokenRequest. A node without a copy saves none.
    pub fn save(&self, store: &Store, key: TokenKey, response: &[u8]) {
        if let Ok(TokenRequest { status: Some(status), .. }) = serde_json::from_slice(response)
            && store.has_copy()
        {
            self.edit(store, |tokens| {
                let is_for_api_server = tokens.is_for_api_server(&key);
                for (_, old) in tokens.latest.extract_if(.., |(saved, _)| *saved == key).filter(|_| is_for_api_server) {
                    let digests = tokens.replaced.digests.entry(key.pod_uid.clone()).or_default();
                    digests.push(digest_of(&old));
                    // The first is kept, because some clients read their token only once.
                    if digests.len() > REPLACED_TOKENS_PER_POD {
                        digests.remove(1);
                    }
                }
                tokens.latest.push((key, status.token));
            });
        }
    }

    fn retain_pods(&self, store: &Store, uids: &BTreeSet<String>) {
        self.edit(store, |tokens| {
            tokens.latest.retain(|(key, _)| uids.contains(&key.pod_uid));
            tokens.replaced.digests.retain(|uid, _| uids.contains(uid));
        });
    }

    fn edit(&self, store: &Store, edit: impl FnOnce(&mut Tokens)) {
        let mut tokens = self.0.lock();
        edit(&mut tokens);
        store.set_json_note(Note::TokenDigests, &tokens.replaced);
        store.set_json_note(Note::Tokens, &tokens.latest);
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
        node.tokens.retain_pods(&node.store, &pod_uids);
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
