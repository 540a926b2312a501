//! A `registry+v1` bundle for OLM, and a file-based catalog that offers it.

mod csv;

use std::collections::BTreeMap;

use k8s_openapi::{Metadata, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition};
use kube::api::ObjectMeta;
use serde::Serialize;

use super::{File, VERSION, Yaml, document, file, operator, roles};
use crate::install::rbac;

const PACKAGE: &str = "moorline";
const CHANNEL: &str = "alpha";
const BUNDLE: &str = "config/olm/bundle";

fn release_name() -> String {
    format!("{PACKAGE}.v{VERSION}")
}

/// `registry/moorline:1` gives `registry/moorline-bundle:1`.
fn bundle_image(image: &str) -> String {
    let unpinned = image.split('@').next().unwrap_or(image);
    // A colon that comes before a slash starts the registry's port, not a tag.
    let (repository, tag) =
        unpinned.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((unpinned, VERSION));
    format!("{repository}-bundle:{tag}")
}

/// A bundle holds one object per file.
fn manifest<K: Metadata<Ty = ObjectMeta> + Serialize>(object: &K) -> Result<File, serde_yaml::Error> {
    let name = object.metadata().name.as_deref().unwrap_or_default();
    Ok(file(format!("{BUNDLE}/manifests/{name}.{}.yaml", K::KIND.to_lowercase()), &document(object)?))
}

pub fn files(definitions: &[CustomResourceDefinition], image: &str) -> Result<Vec<File>, serde_yaml::Error> {
    let mut files = definitions.iter().map(manifest).collect::<Result<Vec<_>, _>>()?;
    for role in roles::aggregated() {
        files.push(manifest(&role)?);
    }
    files.push(manifest(&operator::disruption_budget(None))?);
    // A bundle cannot hold a Role for another namespace.
    for grant in rbac::components().iter().flat_map(|(_, grants)| grants).filter(|grant| grant.namespace.is_none()) {
        // These are not in the CSV's `permissions`, which OLM would widen to all namespaces, Secrets included.
        if let Some((role, binding)) = roles::namespaced(grant, None) {
            files.extend([manifest(&role)?, manifest(&binding)?]);
        }
    }

    let labels: BTreeMap<_, _> = [
        ("mediatype", "registry+v1"),
        ("manifests", "manifests/"),
        ("metadata", "metadata/"),
        ("package", PACKAGE),
        ("channels", CHANNEL),
        ("channel.default", CHANNEL),
    ]
    .map(|(key, value)| (format!("operators.operatorframework.io.bundle.{key}.v1"), value))
    .into();
    let label_lines: String = labels.iter().map(|(key, value)| format!("LABEL {key}={value}\n")).collect();
    files.extend([
        file(
            format!("{BUNDLE}/manifests/{PACKAGE}.clusterserviceversion.yaml"),
            &document(&csv::build(definitions, image)?)?,
        ),
        file(format!("{BUNDLE}/metadata/annotations.yaml"), &document(&BTreeMap::from([("annotations", &labels)]))?),
        file(
            format!("{BUNDLE}/Dockerfile"),
            &format!("FROM scratch\n{label_lines}COPY manifests /manifests/\nCOPY metadata /metadata/\n"),
        ),
        file(format!("config/olm/catalog/{PACKAGE}/catalog.yaml"), &catalog(definitions, image)?),
    ]);
    Ok(files)
}

#[derive(Serialize)]
#[serde(tag = "schema", rename_all_fields = "camelCase")]
enum Entry {
    #[serde(rename = "olm.package")]
    Package { name: &'static str, default_channel: &'static str, description: &'static str },
    #[serde(rename = "olm.channel")]
    Channel { package: &'static str, name: &'static str, entries: [Release; 1] },
    #[serde(rename = "olm.bundle")]
    Bundle {
        package: &'static str,
        name: String,
        image: String,
        properties: Vec<Property>,
        related_images: [RelatedImage; 2],
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Release {
    name: String,
    skip_range: String,
}

#[derive(Serialize)]
#[serde(tag = "type", content = "value", rename_all_fields = "camelCase")]
enum Property {
    #[serde(rename = "olm.package")]
    Package { package_name: &'static str, version: &'static str },
    #[serde(rename = "olm.gvk")]
    Kind { group: String, kind: String, version: String },
}

#[derive(Serialize)]
struct RelatedImage {
    name: &'static str,
    image: String,
}

fn catalog(definitions: &[CustomResourceDefinition], image: &str) -> Yaml {
    let kinds = definitions.iter().flat_map(|definition| {
        let spec = &definition.spec;
        spec.versions.iter().map(|version| Property::Kind {
            group: spec.group.clone(),
            kind: spec.names.kind.clone(),
            version: version.name.clone(),
        })
    });
    let bundle = Entry::Bundle {
        package: PACKAGE,
        name: release_name(),
        image: bundle_image(image),
        properties: kinds.chain([Property::Package { package_name: PACKAGE, version: VERSION }]).collect(),
        related_images: [
            RelatedImage { name: "bundle", image: bundle_image(image) },
            RelatedImage { name: PACKAGE, image: image.into() },
        ],
    };
    // Any earlier release upgrades straight to this one.
    let entries = [Release { name: release_name(), skip_range: format!("<{VERSION}") }];
    let package =
        Entry::Package { name: PACKAGE, default_channel: CHANNEL, description: env!("CARGO_PKG_DESCRIPTION") };
    [package, Entry::Channel { package: PACKAGE, name: CHANNEL, entries }, bundle].iter().map(document).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bundle_image_is_named_after_the_operator_image() {
        assert_eq!(bundle_image("example.com:5000/a/moorline:2@sha256:00"), "example.com:5000/a/moorline-bundle:2");
        assert_eq!(bundle_image("example.com:5000/moorline"), format!("example.com:5000/moorline-bundle:{VERSION}"));
    }
}
