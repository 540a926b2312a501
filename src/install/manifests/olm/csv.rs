//! The ClusterServiceVersion.

use k8s_openapi::{
    api::{apps::v1::DeploymentSpec, rbac::v1::PolicyRule},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSONSchemaProps},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, Serialize, ser::Error};

use super::{PACKAGE, RelatedImage, release_name};
use crate::install::{
    NAMESPACE, OPERATOR,
    manifests::{VERSION, operator, reference, roles},
    rbac,
};

const DESCRIPTION: &str = "Moorline serves clusters that reach out to bare metal and edge sites. A node that joins gets

* a pod subnet and routes to every other node (SubnetPool, SubnetLease),
* DNS names that follow its health (DnsBinding, DnsProvider),
* a local copy of all it needs to keep running, and to reboot, with its uplink down (EdgeSync).

Each component works alone, and a node's network changes only once you enable the agent. Run `moorline uninstall` before \
removing the operator, so that it can remove its DNS records and finalizers.
";

const EXAMPLES: [&str; 6] = [
    include_str!("../../../../examples/subnet-pool.yaml"),
    include_str!("../../../../examples/subnet-pin.yaml"),
    include_str!("../../../../examples/dns-nodes.yaml"),
    include_str!("../../../../examples/dns-provider-builtin.yaml"),
    include_str!("../../../../examples/edge-sync.yaml"),
    include_str!("../../../../examples/config.yaml"),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Csv {
    api_version: &'static str,
    kind: &'static str,
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    display_name: &'static str,
    description: &'static str,
    version: &'static str,
    maturity: &'static str,
    min_kube_version: &'static str,
    keywords: [&'static str; 4],
    provider: Provider,
    install_modes: [InstallMode; 4],
    customresourcedefinitions: Definitions,
    related_images: [RelatedImage; 1],
    install: Install,
}

#[derive(Serialize)]
struct Provider {
    name: &'static str,
}

#[derive(Serialize)]
struct InstallMode {
    r#type: &'static str,
    supported: bool,
}

#[derive(Serialize)]
struct Definitions {
    owned: Vec<Owned>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Owned {
    name: String,
    kind: String,
    version: String,
    display_name: String,
    description: String,
    spec_descriptors: Vec<Descriptor>,
    status_descriptors: Vec<Descriptor>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    path: String,
    display_name: String,
    description: String,
    #[serde(rename = "x-descriptors", skip_serializing_if = "Vec::is_empty")]
    widgets: Vec<&'static str>,
}

#[derive(Serialize)]
struct Install {
    strategy: &'static str,
    spec: InstallSpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InstallSpec {
    deployments: [NamedDeployment; 1],
    cluster_permissions: Vec<Permissions>,
}

#[derive(Serialize)]
struct NamedDeployment {
    name: &'static str,
    spec: Option<DeploymentSpec>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Permissions {
    service_account_name: &'static str,
    rules: Vec<PolicyRule>,
}

pub fn build(definitions: &[CustomResourceDefinition], image: &str) -> Result<Csv, serde_yaml::Error> {
    let first_object = |text| serde_yaml::Deserializer::from_str(text).next().map(serde_yaml::Value::deserialize);
    let examples = EXAMPLES.into_iter().filter_map(first_object).collect::<Result<Vec<_>, _>>()?;
    let annotations = [
        ("alm-examples", &*serde_json::to_string_pretty(&examples).map_err(serde_yaml::Error::custom)?),
        ("capabilities", "Seamless Upgrades"),
        ("categories", "Networking"),
        ("containerImage", image),
        ("description", env!("CARGO_PKG_DESCRIPTION")),
        ("operatorframework.io/suggested-namespace", NAMESPACE),
    ]
    .map(|(key, value)| (key.into(), value.into()));
    let grants =
        rbac::components().into_iter().flat_map(|(_, grants)| grants).filter(|grant| !grant.cluster_wide.is_empty());
    let permissions = |grant: rbac::Grant| {
        Some(Permissions { service_account_name: roles::service_account(grant.to)?, rules: grant.cluster_wide })
    };
    let deployment = NamedDeployment { name: OPERATOR, spec: operator::deployment(image, false).spec };
    let modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"];
    let spec = Spec {
        display_name: "Moorline",
        description: DESCRIPTION,
        version: VERSION,
        maturity: "alpha",
        min_kube_version: "1.33.0",
        keywords: ["edge", "bare metal", "dns", "pod network"],
        provider: Provider { name: "Moorline" },
        install_modes: modes.map(|mode| InstallMode { r#type: mode, supported: mode == "AllNamespaces" }),
        customresourcedefinitions: Definitions { owned: definitions.iter().filter_map(owned).collect() },
        related_images: [RelatedImage { name: PACKAGE, image: image.into() }],
        install: Install {
            strategy: "deployment",
            spec: InstallSpec {
                deployments: [deployment],
                cluster_permissions: grants.filter_map(permissions).collect(),
            },
        },
    };
    let metadata =
        ObjectMeta { name: Some(release_name()), annotations: Some(annotations.into()), ..ObjectMeta::default() };
    Ok(Csv { api_version: "operators.coreos.com/v1alpha1", kind: "ClusterServiceVersion", metadata, spec })
}

fn owned(definition: &CustomResourceDefinition) -> Option<Owned> {
    let root = reference::schema(definition)?;
    let descriptors =
        |section| Some(root.properties.as_ref()?.get(section)?.properties.iter().flatten().map(descriptor).collect());
    Some(Owned {
        name: definition.metadata.name.clone()?,
        kind: definition.spec.names.kind.clone(),
        version: definition.spec.versions.first()?.name.clone(),
        display_name: definition.spec.names.kind.clone(),
        description: root.description.clone()?,
        spec_descriptors: descriptors("spec")?,
        status_descriptors: descriptors("status")?,
    })
}

fn descriptor((name, field): (&String, &JSONSchemaProps)) -> Descriptor {
    let widget = match field.type_.as_deref() {
        _ if name == "conditions" => Some("urn:alm:descriptor:io.kubernetes.conditions"),
        Some("boolean") => Some("urn:alm:descriptor:com.tectonic.ui:booleanSwitch"),
        _ => None,
    };
    let description = field.description.clone().unwrap_or_default();
    Descriptor { path: name.clone(), display_name: name.clone(), description, widgets: widget.into_iter().collect() }
}
