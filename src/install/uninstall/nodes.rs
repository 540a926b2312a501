//! Removes the pod network from the nodes, by running the agent's pod once more on each, with `--cleanup`.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Pod, PodTemplate, PodTemplateSpec},
};
use kube::api::{DeleteParams, ObjectMeta, Patch};
use tokio::time::Instant;

use super::{Error, POLL_INTERVAL, Uninstall};
use crate::{
    install::{AGENT, bulk::for_each, pod},
    k8s::{
        cache::{Scope, list},
        kind,
        request::ApiRequest,
        view,
    },
};

const COMPONENT: &str = "cleanup";
const TEMPLATE: &str = "moorline-cleanup";

impl Uninstall<'_> {
    /// A later run still needs the agents' pod spec if this one stops early, or cannot clear every node.
    pub(super) async fn save_agents_template(&self) -> Result<(), Error> {
        let agents = self.cluster.get::<DaemonSet>(&kind::DAEMON_SET, &self.cluster.own_key(AGENT)).await?;
        let Some(spec) = agents.and_then(|agents| agents.spec) else { return Ok(()) };
        let metadata =
            ObjectMeta { name: Some(TEMPLATE.into()), labels: Some(pod::labels(COMPONENT)), ..ObjectMeta::default() };
        let template = PodTemplate { metadata, template: Some(spec.template) };
        let request = ApiRequest::patch(&kind::POD_TEMPLATE, &self.cluster.own_key(TEMPLATE), &Patch::Apply(template))?;
        Ok(self.client().write(request).await?)
    }

    pub(super) async fn clear_nodes(&self) -> Result<(), Error> {
        // The cleanup removes the agent's condition last, so these are the nodes that are still to be cleared.
        let mut nodes: Vec<view::Node> = list(self.cluster, &Scope::all(&kind::NODE)).await?;
        nodes.retain(|node| node.has_agent_condition);
        let Some(first) = nodes.first() else { return Ok(()) };
        (self.announce)(&format!("remove the pod network from {} of the nodes", nodes.len()));
        if self.options.dry_run {
            return Ok(());
        }
        let saved = self.cluster.get::<PodTemplate>(&kind::POD_TEMPLATE, &self.cluster.own_key(TEMPLATE)).await?;
        let Some(template) = saved.and_then(|saved| saved.template) else {
            return self.give_up(
                nodes.len(),
                format!("{}, since no agents' DaemonSet is left to copy a pod from", first.name),
            );
        };
        self.delete_cleanup_pods().await?;
        for_each(&nodes, async |node| {
            let pod = cleanup_pod(&template, &node.name);
            self.cluster.call(ApiRequest::create(&kind::POD, Some(&self.cluster.namespace), &pod)?).await.map(drop)
        })
        .await?;
        let deadline = Instant::now() + self.options.timeout;
        loop {
            let mut pods: Vec<Pod> = list(self.cluster, &self.cleanup_pods()).await?;
            pods.retain(|pod| pod.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Succeeded"));
            let Some(pod) = pods.first() else { return Ok(()) };
            if Instant::now() > deadline {
                let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
                let cause = pod::why_not_running(pod).map(|cause| format!(" ({cause})")).unwrap_or_default();
                return self.give_up(pods.len(), node + &cause);
            }
            tokio::time::sleep(5 * POLL_INTERVAL).await;
        }
    }

    fn give_up(&self, count: usize, example: String) -> Result<(), Error> {
        if !self.options.force {
            return Err(Error::NotCleared { count, example });
        }
        (self.announce)(&format!("leave the pod network on {count} of the nodes, such as {example}"));
        Ok(())
    }

    fn cleanup_pods(&self) -> Scope<Pod> {
        Scope::all(&kind::POD).in_namespace(Some(&self.cluster.namespace)).with_labels(&pod::selector_text(COMPONENT))
    }

    /// An offline node would keep its pod, and with it the namespace, from going.
    async fn delete_cleanup_pods(&self) -> Result<(), Error> {
        let at_once = DeleteParams::default().grace_period(0);
        let pods = self.client().list(self.cleanup_pods()).await?;
        Ok(for_each(pods, async |pod| self.client().write(ApiRequest::delete(&kind::POD, &pod.key, &at_once)?).await)
            .await?)
    }

    pub(super) async fn delete_cleanup_objects(&self) -> Result<(), Error> {
        self.delete_cleanup_pods().await?;
        Ok(self.client().delete(&kind::POD_TEMPLATE, &self.cluster.own_key(TEMPLATE)).await?)
    }
}

fn cleanup_pod(agents: &PodTemplateSpec, node: &str) -> Pod {
    let mut spec = agents.spec.clone().unwrap_or_default();
    (spec.node_name, spec.affinity, spec.restart_policy) = (Some(node.into()), None, Some("OnFailure".into()));
    for container in &mut spec.containers {
        container.args.get_or_insert_default().push("--cleanup".into());
        (container.liveness_probe, container.readiness_probe, container.ports) = (None, None, None);
    }
    let labels = Some(pod::labels(COMPONENT));
    let metadata = ObjectMeta { generate_name: Some(format!("{TEMPLATE}-")), labels, ..ObjectMeta::default() };
    Pod { metadata, spec: Some(spec), status: None }
}
