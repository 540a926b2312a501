//! Deletes what the operator has created, in an order that leaves nothing stuck.
//!
//! 1. Delete the DnsProviders, DnsBindings and EdgeSyncs. The running operator finalizes them, which removes their
//!    DNS records and tolerations.
//! 2. Stop the operator's controllers, so that they recreate nothing.
//! 3. Delete everything else directly. If asked to, clear the nodes once their agents have ended.
//! 4. Delete what `moorline install` has applied.

mod client;
mod installation;
mod nodes;
pub(super) mod signal;

use std::time::Duration;

use client::Client;
use serde::Serialize;
use tokio::time::Instant;

use super::{AGENT, finalizers, pod};
use crate::{
    api::{DeletionPolicy, DnsConfig, MoorlineConfigSpec},
    controller::{
        conditions::{EDGE_PROBLEM, EDGE_SYNCED},
        election, events,
    },
    install::bulk::for_each,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        owner::MANAGED_BY,
        patch::{AnnotationsPatch, NodeConditionChange, PatchMetadata, patch_node_status},
        view::{DnsProvider, Meta, NodeConditions},
    },
    settings::config_key,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// An operator that runs without leader election holds no lease, so it can only be given time to acknowledge.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(3);

#[derive(Serialize)]
struct SpecPatch<Spec> {
    spec: Spec,
}

pub struct Options {
    pub keep_records: bool,
    pub dry_run: bool,
    /// Removes the pod network from the nodes too.
    pub clear_nodes: bool,
    /// After a timeout, goes on and removes the finalizers that the operator has left.
    pub force: bool,
    /// How long each step waits for the operator or the agents.
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(
        "{object} is still there, held by {finalizers}; find the cause with `moorline status`, fix it and run this \
         again, or pass --force to skip the object's cleanup"
    )]
    NotFinalized { object: String, finalizers: String },
    #[error("{0} is recreated as soon as it is deleted; stop whatever creates it, or pass --force")]
    Recreated(String),
    #[error("the operator has not stopped its controllers; check its log, or stop it, and run this again")]
    OperatorRunning,
    #[error("Moorline is installed in the namespace {0}; run this with --namespace {0}")]
    WrongNamespace(String),
    #[error(
        "the agent's pod {0} has not ended, and would remove its node's routes when the SubnetLeases are deleted; \
         run this again when its node is up, or pass --force"
    )]
    AgentRunning(String),
    #[error(
        "{count} of the nodes could not be cleared, such as {example}; run this again when they are up, or pass --force \
         and run `moorline agent --cleanup` on them later"
    )]
    NotCleared { count: usize, example: String },
    #[error(
        "the node {0} still runs `moorline edge`, and would lose its kube-proxy and its DNS server; run `moorline edge \
         disable` on it, or pass --force"
    )]
    EdgeNodeInUse(String),
}

pub struct Uninstall<'a> {
    pub cluster: &'a Cluster,
    pub options: Options,
    /// Called with a description of each step, before the step is taken.
    pub announce: &'a (dyn Fn(&str) + Sync),
}

impl Uninstall<'_> {
    /// Returns whether the installation itself was deleted too.
    pub async fn run(&self) -> Result<bool, Error> {
        let our_label = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
        self.check_namespace(&our_label).await?;
        self.check_edge_nodes().await?;
        if self.options.keep_records {
            self.retain_records().await?;
        }
        // Providers go first, so that their deletionPolicy decides what happens to the records.
        self.delete_and_wait(&kind::DNS_PROVIDER).await?;
        self.disable_annotation_sources().await?;
        self.delete_and_wait(&kind::DNS_BINDING).await?;
        self.delete_and_wait(&kind::EDGE_SYNC).await?;

        self.stop_controllers().await?;
        if !self.options.dry_run {
            // The operator may have created more from annotations just before it stopped.
            self.force_delete(&kind::DNS_BINDING, Scope::all).await?;
        }

        self.save_agents_template().await?;
        let ours = |kind: &Kind| Scope::all(kind).in_namespace(Some(&self.cluster.namespace)).with_labels(&our_label);
        for kind in [&*kind::DAEMON_SET, &*kind::SERVICE, &*kind::CONFIG_MAP, &*kind::SECRET] {
            self.force_delete(kind, ours).await?;
        }
        self.wait_for_agents_to_exit().await?;
        if self.options.clear_nodes {
            self.clear_nodes().await?;
        }
        self.delete_cleanup_objects().await?;
        for kind in [&*kind::SUBNET_LEASE, &*kind::SUBNET_POOL] {
            self.force_delete(kind, Scope::all).await?;
        }
        self.force_delete(&kind::LEASE, ours).await?;
        for kind in [&*kind::ADMISSION_POLICY_BINDING, &*kind::ADMISSION_POLICY] {
            self.force_delete(kind, |kind| Scope::one(kind, &ObjectKey::global(AGENT)).with_labels(&our_label)).await?;
        }
        self.remove_edge_conditions().await?;
        let our_events = |kind: &Kind| Scope::all(kind).with_field("reportingController", events::REPORTER);
        self.force_delete(&kind::EVENT, our_events).await?;
        // This also removes the annotation that stopped the controllers, so that a later installation runs.
        self.force_delete(&kind::MOORLINE_CONFIG, Scope::all).await?;
        self.delete_installation().await
    }

    fn client(&self) -> Client<'_> {
        Client { cluster: self.cluster, dry_run: self.options.dry_run }
    }

    /// With the wrong namespace, the cluster-scoped objects would be deleted while the agents keep running.
    async fn check_namespace(&self, our_label: &str) -> Result<(), Error> {
        let mut namespaces = Vec::new();
        for kind in [&*kind::LEASE, &*kind::DAEMON_SET, &*kind::SERVICE] {
            let objects = self.client().list(Scope::all(kind).with_labels(our_label)).await?;
            namespaces.extend(objects.into_iter().map(|object| object.key.namespace));
        }
        match namespaces.first() {
            Some(other) if !namespaces.contains(&self.cluster.namespace) => {
                Err(Error::WrongNamespace(other.to_string()))
            }
            _ => Ok(()),
        }
    }

    async fn retain_records(&self) -> Result<(), ApiError> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec {
            deletion_policy: DeletionPolicy,
        }
        let patch = SpecPatch { spec: Spec { deletion_policy: DeletionPolicy::Retain } };
        for provider in self.client().list(Scope::all(&kind::DNS_PROVIDER)).await? {
            (self.announce)(&format!("keep the records of {}", describe(&kind::DNS_PROVIDER, &provider)));
            // HandBack keeps the records too, and Retain would undo its purpose.
            let object = self.cluster.get::<DnsProvider>(&kind::DNS_PROVIDER, &provider.key).await?;
            if object
                .and_then(|object| object.spec.ok())
                .is_none_or(|spec| spec.deletion_policy != DeletionPolicy::HandBack)
            {
                self.client().patch(&kind::DNS_PROVIDER, &provider.key, &patch).await?;
            }
        }
        Ok(())
    }

    async fn disable_annotation_sources(&self) -> Result<(), ApiError> {
        let styles = self.client().config().await?.and_then(|config| config.status.effective?.dns?.annotations);
        if styles.unwrap_or_default().is_empty() {
            return Ok(());
        }
        (self.announce)("stop creating DnsBindings from annotations");
        let dns = Some(DnsConfig { annotations: Some(Vec::new()), ..DnsConfig::default() });
        let patch = SpecPatch { spec: MoorlineConfigSpec { dns, ..MoorlineConfigSpec::default() } };
        self.client().patch(&kind::MOORLINE_CONFIG, &config_key(), &patch).await
    }

    /// Deletes all objects of a kind, and waits for the operator to finalize them.
    async fn delete_and_wait(&self, kind: &Kind) -> Result<(), Error> {
        let mut objects = self.client().list(Scope::all(kind)).await?;
        for object in &objects {
            (self.announce)(&format!("delete {}", describe(kind, object)));
        }
        if objects.is_empty() || self.options.dry_run {
            return Ok(());
        }
        let mut deadline = None;
        let remaining = loop {
            let live = objects.iter().filter(|object| !object.deleting);
            for_each(live, async |object| self.client().delete(kind, &object.key).await).await?;
            // The operator's time starts when it has been told of every deletion.
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.options.timeout);
            tokio::time::sleep(POLL_INTERVAL).await;
            objects = self.client().list(Scope::all(kind)).await?;
            match objects.first() {
                None => return Ok(()),
                Some(remaining) if Instant::now() > deadline => break remaining,
                Some(_) => {}
            }
        };
        if self.options.force {
            (self.announce)("stop waiting for the operator");
            self.force_delete(kind, Scope::all).await
        } else if remaining.deleting {
            Err(Error::NotFinalized { object: describe(kind, remaining), finalizers: remaining.finalizers.join(", ") })
        } else {
            Err(Error::Recreated(describe(kind, remaining)))
        }
    }

    async fn stop_controllers(&self) -> Result<(), Error> {
        if self.client().config().await?.is_none() {
            return Ok(());
        }
        (self.announce)("stop the operator's controllers");
        if self.options.dry_run {
            return Ok(());
        }
        let annotations = [(signal::ANNOTATION, Some("true".into()))].into();
        let patch = AnnotationsPatch { metadata: PatchMetadata { annotations, ..PatchMetadata::default() } };
        self.client().patch(&kind::MOORLINE_CONFIG, &config_key(), &patch).await?;
        let started = Instant::now();
        loop {
            let is_acknowledged = self.client().config().await?.is_some_and(|config| signal::is_acknowledged(&config));
            match election::leader(self.cluster).await? {
                None if is_acknowledged || started.elapsed() > ACKNOWLEDGEMENT_WAIT => return Ok(()),
                Some(_) if started.elapsed() > self.options.timeout.max(ACKNOWLEDGEMENT_WAIT) => {
                    return if self.options.force { Ok(()) } else { Err(Error::OperatorRunning) };
                }
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    async fn wait_for_agents_to_exit(&self) -> Result<(), Error> {
        let deadline = Instant::now() + self.options.timeout;
        let agents = Scope::all(&kind::POD)
            .in_namespace(Some(&self.cluster.namespace))
            .with_labels(&pod::selector_text("agent"));
        while let Some(agent) = self.client().list(agents.clone()).await?.pop()
            && !self.options.dry_run
        {
            if Instant::now() > deadline {
                return if self.options.force { Ok(()) } else { Err(Error::AgentRunning(agent.key.to_string())) };
            }
            tokio::time::sleep(5 * POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// The operator removes these conditions when the last EdgeSync is deleted, but it may not have been running.
    async fn remove_edge_conditions(&self) -> Result<(), ApiError> {
        let nodes = list::<NodeConditions, _>(self.cluster, &Scope::all(&kind::NODE)).await?;
        for type_ in [EDGE_SYNCED, EDGE_PROBLEM] {
            let nodes: Vec<_> = nodes.iter().filter(|node| node.find(type_).is_some()).collect();
            if !nodes.is_empty() {
                (self.announce)(&format!("remove the condition {type_} from {} of the Nodes", nodes.len()));
            }
            let removal = NodeConditionChange::remove(type_);
            for_each(nodes, async |node| {
                self.client().write(patch_node_status(&node.key, PatchMetadata::default(), Some(&removal))?).await
            })
            .await?;
        }
        Ok(())
    }

    /// Removes Moorline's finalizers from the objects and deletes them, with no help from the operator.
    async fn force_delete(&self, kind: &Kind, scope: impl Fn(&Kind) -> Scope) -> Result<(), Error> {
        let objects = self.client().list(scope(kind)).await?;
        match &objects[..] {
            [] => {}
            [only] => (self.announce)(&format!("delete {}", describe(kind, only))),
            many => (self.announce)(&format!("delete {} {kind}", many.len())),
        }
        let delete = async |object: Meta| {
            if let Some(patch) = finalizers::removal_patch(&object) {
                self.client().patch(kind, &object.key, &patch).await?;
            }
            self.client().delete(kind, &object.key).await
        };
        Ok(for_each(objects, delete).await?)
    }
}

fn describe(kind: &Kind, object: &Meta) -> String {
    format!("{} {}", kind.name, object.key)
}
