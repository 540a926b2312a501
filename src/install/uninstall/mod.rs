//! Takes back what the operator has made, in the order that leaves nothing stuck.
//!
//! 1. The running operator removes DNS records and tolerations, as their objects are deleted.
//! 2. It stands down, so that it puts nothing back.
//! 3. The rest is deleted from here.

pub(super) mod signal;

use std::time::Duration;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{AGENT, finalizers, pod};
use crate::{
    api::{DeletionPolicy, DnsConfig, MoorlineConfigSpec},
    controller::{
        conditions::EDGE_SYNCED,
        election, events,
        writer::{MetadataPatch, PatchType},
    },
    k8s::{
        cache::{Scope, list},
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind,
        kind::Kind,
        owner::MANAGED_BY,
        view::{Bare, Meta, MoorlineConfig},
    },
    settings::config_key,
};

const POLL: Duration = Duration::from_millis(200);
const ANSWER_TIME: Duration = Duration::from_secs(3);

pub struct Options {
    pub keep_records: bool,
    pub dry_run: bool,
    /// Goes on when a wait runs out, removing the finalizers that the operator has not.
    pub force: bool,
    pub patience: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(
        "{0} is still there, held by {1}; see why with `moorline status`, mend that and run this again, \
         or pass --force to leave behind what it stands for"
    )]
    Held(String, String),
    #[error("{0} is made again as soon as it is deleted; stop what makes it, or pass --force")]
    MadeAgain(String),
    #[error("the operator has not stood down; look at its log, or stop it, and run this again")]
    StillRunning,
    #[error("Moorline is installed in the namespace {0}; run this with --namespace {0}")]
    Elsewhere(String),
    #[error(
        "the agent's pod {0} has not ended, and would remove its node's routes with the SubnetLeases; \
         run this again when its node is up, or pass --force"
    )]
    AgentRunning(String),
}

#[derive(Serialize)]
struct SpecPatch<Spec> {
    spec: Spec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Retain {
    deletion_policy: DeletionPolicy,
}

pub struct Uninstall<'a> {
    pub cluster: &'a Cluster,
    pub options: Options,
    /// Hears of each step before it is taken.
    pub announce: &'a (dyn Fn(&str) + Sync),
}

impl Uninstall<'_> {
    pub async fn run(&self) -> Result<(), Error> {
        let ours = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
        self.check_namespace(&ours).await?;
        if self.options.keep_records {
            for provider in self.find(&kind::DNS_PROVIDER, Scope::all).await? {
                let patch = SpecPatch { spec: Retain { deletion_policy: DeletionPolicy::Retain } };
                (self.announce)(&format!("keep the records of {}", describe(&kind::DNS_PROVIDER, &provider.key)));
                self.patch(&kind::DNS_PROVIDER, &provider.key, &patch).await?;
            }
        }
        // Providers first, so that their deletionPolicy decides about the records.
        self.delete_through_operator(&kind::DNS_PROVIDER).await?;
        self.stop_making_bindings().await?;
        self.delete_through_operator(&kind::DNS_BINDING).await?;
        self.delete_through_operator(&kind::EDGE_SYNC).await?;
        self.stand_operator_down().await?;
        if !self.options.dry_run {
            // Those that it made from annotations in its last moments.
            self.remove(&kind::DNS_BINDING, Scope::all).await?;
        }

        let made_here = |kind: &Kind| Scope::all(kind).in_namespace(Some(&self.cluster.namespace)).with_labels(&ours);
        for kind in [&kind::DAEMON_SET, &kind::SERVICE, &kind::CONFIG_MAP, &kind::SECRET] {
            self.remove(kind, made_here).await?;
        }
        self.wait_for_agents().await?;
        for kind in [&kind::SUBNET_LEASE, &kind::SUBNET_POOL] {
            self.remove(kind, Scope::all).await?;
        }
        self.remove(&kind::LEASE, made_here).await?;
        for kind in [&kind::ADMISSION_POLICY_BINDING, &kind::ADMISSION_POLICY] {
            self.remove(kind, |kind| Scope::one(kind, &ObjectKey::global(AGENT)).with_labels(&ours)).await?;
        }
        self.remove_edge_conditions().await?;
        self.remove(&kind::EVENT, |kind| Scope::all(kind).with_field("reportingController", events::REPORTER)).await?;
        // Last, and with it the annotation, so that a later installation starts afresh.
        self.remove(&kind::MOORLINE_CONFIG, Scope::all).await
    }

    /// With the wrong namespace, the cluster-wide half would go while the agents run on.
    async fn check_namespace(&self, ours: &str) -> Result<(), Error> {
        let mut homes = Vec::new();
        for kind in [&kind::LEASE, &kind::DAEMON_SET, &kind::SERVICE] {
            homes.extend(
                self.find(kind, |kind| Scope::all(kind).with_labels(ours))
                    .await?
                    .into_iter()
                    .map(|made| made.key.namespace),
            );
        }
        match homes.first() {
            Some(home) if !homes.contains(&self.cluster.namespace) => Err(Error::Elsewhere(home.to_string())),
            _ => Ok(()),
        }
    }

    /// The operator removes them with the last EdgeSync, but it may not have been running.
    async fn remove_edge_conditions(&self) -> Result<(), ApiError> {
        #[derive(Deserialize)]
        struct Node {
            metadata: Meta,
            #[serde(default)]
            status: Conditions,
        }
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default)]
        struct Conditions {
            conditions: Vec<Condition>,
        }
        #[derive(Deserialize, Serialize)]
        struct Condition {
            r#type: String,
            #[serde(rename = "$patch", skip_deserializing)]
            directive: &'static str,
        }
        #[derive(Serialize)]
        struct StatusPatch {
            status: Conditions,
        }
        let mut nodes = list::<Node>(self.cluster, &Scope::all(&kind::NODE)).await?;
        nodes.retain(|node| node.status.conditions.iter().any(|condition| condition.r#type == EDGE_SYNCED));
        if !nodes.is_empty() {
            (self.announce)(&format!("remove the condition {EDGE_SYNCED} from {} of the Nodes", nodes.len()));
        }
        let conditions = vec![Condition { r#type: EDGE_SYNCED.into(), directive: "delete" }];
        let patch = StatusPatch { status: Conditions { conditions } };
        for node in nodes {
            let path = kind::NODE.object_path(&node.metadata.key) + "/status";
            self.write(PatchType::Strategic.call(&kind::NODE, path, &patch)?).await?;
        }
        Ok(())
    }

    async fn wait_for_agents(&self) -> Result<(), Error> {
        let deadline = Instant::now() + self.options.patience;
        let agents = |kind: &Kind| {
            Scope::all(kind).in_namespace(Some(&self.cluster.namespace)).with_labels(&pod::selector_text("agent"))
        };
        while let Some(agent) = self.find(&kind::POD, agents).await?.pop().filter(|_| !self.options.dry_run) {
            if Instant::now() > deadline {
                return if self.options.force { Ok(()) } else { Err(Error::AgentRunning(agent.key.to_string())) };
            }
            tokio::time::sleep(5 * POLL).await;
        }
        Ok(())
    }

    async fn config(&self) -> Result<Option<MoorlineConfig>, ApiError> {
        match self.cluster.get(&kind::MOORLINE_CONFIG, &config_key()).await {
            Err(ApiError::CrdsMissing) => Ok(None),
            outcome => outcome,
        }
    }

    async fn stop_making_bindings(&self) -> Result<(), ApiError> {
        let styles = self.config().await?.and_then(|config| config.status.effective?.dns?.annotations);
        if styles.is_none_or(|styles| styles.is_empty()) {
            return Ok(());
        }
        (self.announce)("stop making DnsBindings from annotations");
        let dns = Some(DnsConfig { annotations: Some(Vec::new()), ..DnsConfig::default() });
        self.patch(
            &kind::MOORLINE_CONFIG,
            &config_key(),
            &SpecPatch { spec: MoorlineConfigSpec { dns, ..Default::default() } },
        )
        .await
    }

    async fn delete_through_operator(&self, kind: &Kind) -> Result<(), Error> {
        let deadline = Instant::now() + self.options.patience;
        let mut objects = self.find(kind, Scope::all).await?;
        objects.iter().for_each(|object| (self.announce)(&format!("delete {}", describe(kind, &object.key))));
        let mut has_tried = false;
        while let Some(held) = objects.first().filter(|_| !self.options.dry_run) {
            if std::mem::replace(&mut has_tried, true) && Instant::now() > deadline {
                match (self.options.force, describe(kind, &held.key)) {
                    (false, object) if held.deleting => return Err(Error::Held(object, held.finalizers.join(", "))),
                    (false, object) => return Err(Error::MadeAgain(object)),
                    (true, _) => {}
                }
                (self.announce)("stop waiting for the operator");
                return self.remove(kind, Scope::all).await;
            }
            for object in objects.iter().filter(|object| !object.deleting) {
                self.delete(kind, &object.key).await?;
            }
            tokio::time::sleep(POLL).await;
            objects = self.find(kind, Scope::all).await?;
        }
        Ok(())
    }

    async fn stand_operator_down(&self) -> Result<(), Error> {
        if self.config().await?.is_none() {
            return Ok(());
        }
        (self.announce)("stop the operator's loops");
        let metadata = ObjectMeta {
            annotations: Some([(signal::ANNOTATION.into(), "true".into())].into()),
            ..Default::default()
        };
        self.patch(&kind::MOORLINE_CONFIG, &config_key(), &MetadataPatch { metadata }).await?;
        let started = Instant::now();
        if self.options.dry_run {
            return Ok(());
        }
        loop {
            let is_confirmed = self.config().await?.is_some_and(|config| signal::is_confirmed(&config));
            match election::leader(self.cluster).await? {
                // There may still be an operator that runs without elections; it gets a moment to answer.
                None if is_confirmed || started.elapsed() > ANSWER_TIME => return Ok(()),
                Some(_) if started.elapsed() > self.options.patience.max(ANSWER_TIME) => {
                    return if self.options.force { Ok(()) } else { Err(Error::StillRunning) };
                }
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Deletes objects with no help from the operator.
    async fn remove(&self, kind: &Kind, scope: impl Fn(&Kind) -> Scope) -> Result<(), Error> {
        let objects = self.find(kind, scope).await?;
        match &objects[..] {
            [] => {}
            [only] => (self.announce)(&format!("delete {}", describe(kind, &only.key))),
            many => (self.announce)(&format!("delete {} {kind}", many.len())),
        }
        for object in objects {
            if let Some(patch) = finalizers::without_our_finalizers(&object) {
                self.patch(kind, &object.key, &patch).await?;
            }
            self.delete(kind, &object.key).await?;
        }
        Ok(())
    }

    async fn find(&self, kind: &Kind, scope: impl Fn(&Kind) -> Scope) -> Result<Vec<Meta>, ApiError> {
        match list::<Bare>(self.cluster, &scope(kind).metadata_only()).await {
            Err(ApiError::CrdsMissing) => Ok(Vec::new()),
            found => Ok(found?.into_iter().map(|object| object.metadata).collect()),
        }
    }

    async fn patch(&self, kind: &Kind, key: &ObjectKey, patch: &impl Serialize) -> Result<(), ApiError> {
        self.write(PatchType::Merge.call(kind, kind.object_path(key), patch)?).await
    }

    async fn delete(&self, kind: &Kind, key: &ObjectKey) -> Result<(), ApiError> {
        self.write(Call { method: Method::DELETE, ..Call::get(kind, kind.object_path(key)) }).await
    }

    async fn write(&self, call: Call<'_>) -> Result<(), ApiError> {
        if self.options.dry_run {
            return Ok(());
        }
        match self.cluster.call(call).await {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn describe(kind: &Kind, key: &ObjectKey) -> String {
    format!("{} {key}", kind.name)
}
