//! Decides whether an installation is safe, and says what to do if it is not.

use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::version::Info};

use super::{Options, deployment, objects, survey::Survey};
use crate::util::finding::{
    Findings,
    Level::{Failure, Ok as Fine, Warning},
};

const OLDEST_MINOR_VERSION: u32 = 33;
/// The names of other pod networks' DaemonSets contain these.
const OTHER_NETWORKS: [&str; 12] = [
    "antrea-agent",
    "anetd",
    "aws-node",
    "calico-node",
    "canal",
    "cilium",
    "kindnet",
    "flannel",
    "kube-ovn-cni",
    "kube-router",
    "ovnkube-node",
    "weave-net",
];

pub fn judge(version: &Info, survey: &Survey, options: &Options) -> Findings {
    let mut findings = Findings::default();
    // Managed clusters write the minor version as "33+".
    let minor: u32 = version.minor.trim_end_matches('+').parse().unwrap_or_default();
    if minor < OLDEST_MINOR_VERSION {
        let message =
            format!("Kubernetes {} is too old. Upgrade it to 1.{OLDEST_MINOR_VERSION} or later.", version.git_version);
        findings.add(Failure, "version", message);
    } else {
        findings.add(Fine, "version", format!("Kubernetes {} is supported.", version.git_version));
    }
    survey.operators.iter().for_each(|existing| judge_existing(&mut findings, existing, options));
    if survey.namespace.as_ref().is_some_and(|namespace| namespace.deleting) {
        let message = format!("The namespace {} is still being deleted. Wait until it is gone.", options.namespace);
        findings.add(Failure, "namespace", message);
    }
    if options.network {
        judge_network(&mut findings, survey, options);
    }
    judge_allocator(&mut findings, survey, options);
    judge_hub(&mut findings, survey, options);
    findings
}

fn judge_existing(findings: &mut Findings, existing: &Deployment, options: &Options) {
    let metadata = &existing.metadata;
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    let keys = || metadata.labels.iter().chain(&metadata.annotations).flatten().map(|(key, _)| key);
    let has_key = |prefixes: &[&str]| keys().any(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)));
    let (level, message) = if has_key(&["meta.helm.sh/"]) {
        (Failure, format!("Helm manages the installation in {namespace}. Upgrade it with `helm upgrade`."))
    } else if has_key(&["olm."]) {
        (Failure, format!("OLM manages the installation in {namespace}. Upgrade it through its catalog."))
    } else if namespace != options.namespace {
        (Failure, format!("A cluster can have only one installation. To upgrade it, pass --namespace {namespace}."))
    } else if has_key(&["kustomize.toolkit.fluxcd.io/name", "argocd.argoproj.io/tracking-id"]) && !options.dry_run {
        (Warning, "Flux or Argo CD may undo this upgrade. Commit the output of --dry-run instead.".into())
    } else {
        let image = deployment::container(existing).and_then(|container| container.image.as_deref());
        (Fine, format!("Moorline is installed with the image {}. Its settings are kept.", image.unwrap_or_default()))
    };
    findings.add(level, "installation", message);
}

fn judge_network(findings: &mut Findings, survey: &Survey, options: &Options) {
    let is_network = |name: &str| OTHER_NETWORKS.iter().any(|other| name.contains(other));
    let agent = survey.config.as_ref().and_then(|config| config.spec.as_ref().ok()?.network.as_ref()?.agent.as_ref());
    // During a migration both networks run, each on its own nodes.
    let is_migrating = survey.daemon_sets.iter().any(|key| *key.name == *crate::install::AGENT)
        || agent.is_some_and(|agent| agent.node_selector.is_some());
    let networked = survey.nodes.iter().find(|node| node.ready && !node.has_agent_condition);
    let (level, message) = match survey.daemon_sets.iter().find(|key| is_network(&key.name)) {
        _ if options.ignore_other_network => (Warning, "Other pod networks were not looked for.".into()),
        None if !is_migrating && let Some(node) = networked => (
            Failure,
            format!(
                "The node {} is Ready, so it already has a pod network, such as that of k3s or of a cloud. Leave out \
                 --network. If that is only a stale file in /etc/cni/net.d, pass --ignore-other-network.",
                node.name
            ),
        ),
        None => (Fine, "No other pod network was found.".into()),
        Some(other) if is_migrating => (Warning, format!("The DaemonSet {other} must not run on the agents' nodes.")),
        Some(other) if other.name.contains("flannel") => (
            Failure,
            format!(
                "flannel ({other}) is the pod network. Leave out --network, and move the nodes one at a time, as \
                 docs/guides/migrate-from-flannel.md shows."
            ),
        ),
        Some(other) => {
            (Failure, format!("The DaemonSet {other} is another pod network. Remove it, or leave out --network."))
        }
    };
    findings.add(level, "network", message);
    if agent.is_some_and(|agent| agent.enabled == Some(false)) {
        let message =
            "The MoorlineConfig turns the agents off, which overrides --network. Remove its network.agent.enabled.";
        findings.add(Warning, "network", message);
    }
    let level =
        survey.namespace.as_ref().and_then(|namespace| namespace.labels.get("pod-security.kubernetes.io/enforce"));
    if !survey.owns_namespace() && level.is_some_and(|level| level != "privileged") {
        let message =
            format!("Pod Security forbids the agents in {}. Label it privileged, or use another.", options.namespace);
        findings.add(Failure, "namespace", message);
    }
}

fn judge_allocator(findings: &mut Findings, survey: &Survey, options: &Options) {
    let new_ranges: Vec<String> = objects::new_pool_ranges(survey, options).iter().map(ToString::to_string).collect();
    let (level, message) = if survey.controller_manager_allocates == Some(true) && !new_ranges.is_empty() {
        let message = "kube-controller-manager allocates podCIDRs, and a Node's podCIDR can be set only once. Start it \
                       with --allocate-node-cidrs=false, or leave out --pod-cidrs to use its subnets.";
        (Failure, message.into())
    } else if survey.has_other_allocator() && !new_ranges.is_empty() {
        (Warning, "Some nodes already have podCIDRs. Make sure that whatever allocated those is turned off.".into())
    } else if !new_ranges.is_empty() {
        (Fine, format!("The nodes get their pod subnets from {}.", new_ranges.join(" and ")))
    } else if survey.has_other_allocator() && !survey.pools.is_empty() {
        (Warning, "kube-controller-manager allocates podCIDRs too. Start it with --allocate-node-cidrs=false.".into())
    } else if survey.has_other_allocator() && options.network {
        (Fine, "Another allocator gives the nodes their podCIDRs, and Moorline will route those.".into())
    } else {
        return;
    };
    findings.add(level, "allocator", message);
}

fn judge_hub(findings: &mut Findings, survey: &Survey, options: &Options) {
    let has_urls = |flags: &[String]| flags.iter().any(|flag| flag.starts_with("--hub-urls"));
    let in_config =
        survey.config.as_ref().and_then(|config| config.spec.as_ref().ok()?.edge.as_ref()?.hub_urls.as_ref());
    if in_config.is_some() && has_urls(&options.operator_flags) {
        findings.add(Warning, "hub", "The MoorlineConfig has its own edge.hubURLs, which override --hub-urls.");
    } else if options.edge && in_config.is_none() && !has_urls(&deployment::flags(survey, options)) {
        findings.add(Warning, "hub", "Edge nodes cannot find the hub until you run this again with --hub-urls.");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::{key::ObjectKey, view};

    fn operator(namespace: &str, label: &str) -> Vec<Deployment> {
        vec![serde_json::from_value(json!({"metadata": {"namespace": namespace, "labels": {label: "x"}}})).unwrap()]
    }

    #[test]
    fn each_obstacle_is_named_with_its_remedy() {
        type Change = fn(&mut Info, &mut Survey, &mut Options);
        let cases: [(Change, Option<&str>); 12] = [
            (|_, survey, _| survey.nodes = vec![view::Node { ready: true, ..view::Node::default() }], Some("k3s")),
            (|_, _, _| {}, None),
            (|version, _, _| version.minor = "32".into(), Some("1.33 or later")),
            (|_, survey, _| survey.operators = operator("here", "team"), None),
            (|_, survey, _| survey.operators = operator("there", "team"), Some("--namespace there")),
            (|_, survey, _| survey.operators = operator("here", "meta.helm.sh/release-name"), Some("helm upgrade")),
            (|_, survey, _| survey.operators = operator("here", "olm.owner"), Some("its catalog")),
            (
                |_, survey, _| survey.operators = operator("here", "olm.operatorframework.io/owner-kind"),
                Some("its catalog"),
            ),
            (
                |_, survey, _| survey.daemon_sets = vec![ObjectKey::new("a", "kube-flannel-ds")],
                Some("migrate-from-flannel"),
            ),
            (
                |_, survey, _| {
                    survey.daemon_sets = ["cilium", "moorline-agent"].map(|name| ObjectKey::new("a", name)).into()
                },
                None,
            ),
            (|_, survey, _| survey.controller_manager_allocates = Some(true), None),
            (
                |_, survey, options| {
                    survey.controller_manager_allocates = Some(true);
                    options.pod_cidrs = vec!["10.1.0.0/16".parse().unwrap()];
                },
                Some("--allocate-node-cidrs=false"),
            ),
        ];
        for (change, remedy) in cases {
            let (mut version, mut survey) = (Info { minor: "33+".into(), ..Info::default() }, Survey::default());
            let mut options = Options { namespace: "here".into(), network: true, ..Options::default() };
            change(&mut version, &mut survey, &mut options);
            let failure = judge(&version, &survey, &options).first_failure().map(|finding| finding.message.clone());
            assert_eq!(failure.is_some(), remedy.is_some(), "{failure:?} {remedy:?}");
            assert!(failure.unwrap_or_default().contains(remedy.unwrap_or_default()), "{remedy:?}");
        }
    }
}
