//! The check's own objects. They are in the operator's namespace, where its image can be pulled.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::{
    api::core::v1::{
        Container, Event, HostPathVolumeSource, Pod, PodSpec, SecurityContext, Service, ServicePort, ServiceSpec,
        Toleration, Volume, VolumeMount,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::{SignedDuration, Timestamp},
};
use kube::api::DeleteParams;
use tokio::time::Instant;

use super::probe::{self, Probe, READER_KUBECONFIG, echo};
use crate::{
    install::pod,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        request::ApiRequest,
        selector::Labels,
        view::MetadataOnly,
    },
};

const COMPONENT: &str = "check";
/// Tells apart the checks that run at the same time.
const RUN_LABEL: &str = "moorline.dev/check";
const ROLE_LABEL: &str = "moorline.dev/check-role";
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// By then a pod has ended by itself, and a later check deletes what one that was killed has left.
const MAX_AGE: SignedDuration = SignedDuration::from_mins(30);

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    Server,
    Client,
    /// Reads the local API of an edge node.
    CopyReader,
}

pub struct Server {
    pub node: String,
    pub addresses: Vec<IpAddr>,
}

pub struct OwnService {
    pub key: ObjectKey,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}

/// The inner error says why a pod did not do its job.
type PodResult<T> = Result<Result<T, String>, ApiError>;

pub struct Pods<'a> {
    pub cluster: &'a Cluster,
    operator: &'a PodSpec,
    timeout: Duration,
    run: String,
}

impl<'a> Pods<'a> {
    pub fn new(cluster: &'a Cluster, operator: &'a PodSpec, timeout: Duration) -> Self {
        Self { cluster, operator, timeout, run: format!("moorline-check-{:08x}", fastrand::u32(..)) }
    }

    pub fn metadata(&self) -> ObjectMeta {
        let mut labels = pod::labels(COMPONENT);
        labels.insert(RUN_LABEL.into(), self.run.clone());
        ObjectMeta { labels: Some(labels), ..ObjectMeta::default() }
    }

    pub async fn create_service(&self) -> Result<OwnService, ApiError> {
        let selector = [(RUN_LABEL.into(), self.run.clone()), (ROLE_LABEL.into(), <&str>::from(Role::Server).into())];
        let spec = ServiceSpec {
            selector: Some(selector.into()),
            ip_family_policy: Some("PreferDualStack".into()),
            ports: Some(vec![ServicePort { port: echo::PORT.into(), ..ServicePort::default() }]),
            ..ServiceSpec::default()
        };
        let metadata = ObjectMeta { name: Some(self.run.clone()), ..self.metadata() };
        let labels = metadata.labels.clone().unwrap_or_default().into_iter().collect();
        let service = Service { metadata, spec: Some(spec), status: None };
        let created =
            self.cluster.call(ApiRequest::create(&kind::SERVICE, Some(&self.cluster.namespace), &service)?).await?;
        let addresses =
            serde_json::from_str::<Service>(&created)?.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
        let addresses = addresses.iter().filter_map(|address| address.parse().ok()).collect();
        Ok(OwnService { key: self.cluster.own_key(&self.run), labels, addresses })
    }

    /// Returns the addresses of each node's pod.
    pub async fn start_servers(&self, nodes: &[&str]) -> Result<Vec<Result<Vec<IpAddr>, String>>, ApiError> {
        let addresses = |pod: &Pod| {
            let status = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running"))?;
            status.container_statuses.as_ref()?.first().filter(|container| container.ready)?;
            Some(status.pod_ips.as_ref()?.iter().filter_map(|address| address.ip.parse().ok()).collect())
        };
        let start = |node: &&str| self.run_until(self.pod(node, Role::Server, None), self.timeout, addresses);
        futures::future::try_join_all(nodes.iter().map(start)).await
    }

    /// Returns an error for each probe, which is empty if the probe succeeded.
    pub async fn run_probes(&self, node: &str, role: Role, probes: &[&Probe]) -> PodResult<Vec<String>> {
        let errors = |pod: &Pod| {
            let errors: Vec<String> = serde_json::from_str(termination_message(pod)?).ok()?;
            (errors.len() == probes.len()).then_some(errors)
        };
        let pod = self.pod(node, role, Some(serde_json::to_string(probes)?));
        self.run_until(pod, self.timeout + probe::PATIENCE, errors).await
    }

    async fn run_until<T>(&self, pod: Pod, timeout: Duration, result: impl Fn(&Pod) -> Option<T>) -> PodResult<T> {
        let created =
            match self.cluster.call(ApiRequest::create(&kind::POD, Some(&self.cluster.namespace), &pod)?).await {
                Err(ApiError::Refused(cause)) => return Ok(Err(format!("The cluster refused the pod: {cause}"))),
                created => created?,
            };
        let (key, deadline) = (serde_json::from_str::<MetadataOnly>(&created)?.metadata.key, Instant::now() + timeout);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Some(pod) = self.cluster.get::<Pod>(&kind::POD, &key).await? else {
                return Ok(Err("Something deleted the pod".into()));
            };
            if let Some(result) = result(&pod) {
                return Ok(Ok(result));
            }
            let status = pod.status.clone().unwrap_or_default();
            if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
                let cause = termination_message(&pod).or(status.message.as_deref()).unwrap_or_default();
                return Ok(Err(format!("The pod ended early: {}", cause.lines().next().unwrap_or_default())));
            }
            if Instant::now() > deadline {
                let cause = pod::why_not_running(&pod).or(self.last_warning(&key).await?);
                return Ok(Err(cause.unwrap_or("Its kubelet did not report on the pod in time".into())));
            }
        }
    }

    /// A pod's status does not say why its sandbox or its volumes cannot be set up.
    async fn last_warning(&self, pod: &ObjectKey) -> Result<Option<String>, ApiError> {
        let events = kind::KindOf::<Event>::new();
        let scope = Scope::all(&events).in_namespace(pod.namespace()).with_field("involvedObject.name", &pod.name);
        let events: Vec<Event> = list(self.cluster, &scope).await?;
        Ok(events.into_iter().rfind(|event| event.type_.as_deref() == Some("Warning")).and_then(|event| event.message))
    }

    fn pod(&self, node: &str, role: Role, probes: Option<String>) -> Pod {
        let operator = self.operator.containers.iter().find(|container| container.name == "operator");
        let operator = operator.cloned().unwrap_or_default();
        // It requests nothing, so that a full node admits it too.
        let mut container = Container {
            name: "probe".into(),
            image: operator.image,
            image_pull_policy: operator.image_pull_policy,
            // Kubernetes would expand a `$(NAME)` in the arguments.
            args: Some(["probe".into()].into_iter().chain(probes.map(|json| json.replace('$', "$$"))).collect()),
            env: Some(vec![pod::field_variable(("NODE_NAME", "spec.nodeName"))]),
            security_context: Some(SecurityContext {
                run_as_non_root: Some(true),
                ..pod::restricted_security_context()
            }),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            ..Container::default()
        };
        let mut volumes = None;
        if role == Role::CopyReader {
            // Only root can read the kubeconfig.
            container.security_context =
                Some(SecurityContext { run_as_user: Some(0), ..pod::restricted_security_context() });
            let (name, path) = (String::from("kubeconfig"), String::from(READER_KUBECONFIG));
            let mount = VolumeMount {
                name: name.clone(),
                mount_path: path.clone(),
                read_only: Some(true),
                ..VolumeMount::default()
            };
            container.volume_mounts = Some(vec![mount]);
            let host_path = Some(HostPathVolumeSource { path, type_: Some("File".into()) });
            volumes = Some(vec![Volume { name, host_path, ..Volume::default() }]);
        }
        let spec = PodSpec {
            node_name: Some(node.into()),
            host_network: Some(role == Role::CopyReader),
            volumes,
            restart_policy: Some("Never".into()),
            active_deadline_seconds: Some(MAX_AGE.as_secs()),
            termination_grace_period_seconds: Some(0),
            automount_service_account_token: Some(false),
            image_pull_secrets: self.operator.image_pull_secrets.clone(),
            tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]),
            ..pod::spec(container)
        };
        let mut metadata = ObjectMeta { generate_name: Some(format!("{}-", self.run)), ..self.metadata() };
        metadata.labels.get_or_insert_default().insert(ROLE_LABEL.into(), <&str>::from(role).into());
        Pod { metadata, spec: Some(spec), status: None }
    }

    /// Deletes the objects of this check, and the old ones of any other.
    pub async fn clean_up(&self) -> Result<(), ApiError> {
        let kinds: [&Kind; 3] = [&kind::DNS_BINDING, &kind::SERVICE, &kind::POD];
        for kind in kinds {
            let scope = Scope::all(kind).in_namespace(Some(&self.cluster.namespace)).with_labels(RUN_LABEL);
            for MetadataOnly { metadata } in list(self.cluster, &scope.metadata_only()).await? {
                let is_abandoned = Timestamp::now().duration_since(metadata.created) > MAX_AGE;
                if metadata.labels.get(RUN_LABEL) == Some(&self.run) || is_abandoned {
                    match self.cluster.call(ApiRequest::delete(kind, &metadata.key, &DeleteParams::default())?).await {
                        Ok(_) | Err(ApiError::NotFound(_)) => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }
}

fn termination_message(pod: &Pod) -> Option<&str> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    container.state.as_ref()?.terminated.as_ref()?.message.as_deref()
}
