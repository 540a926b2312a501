//! Asks whether the user may apply every object, so that an installation does not stop halfway.

use std::collections::BTreeSet;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};

use super::{Error, objects::Manifest};
use crate::k8s::{cluster::Cluster, kind::Kind, request::ApiRequest};

pub async fn check(cluster: &Cluster, manifests: &[Manifest]) -> Result<(), Error> {
    let mut needed = BTreeSet::new();
    for Manifest { kind, key, .. } in manifests {
        // Kubernetes lets a user grant only the rights that they have, unless they may also do these.
        let granting: &[&str] = if kind.name.ends_with("Role") { &["escalate", "bind"] } else { &[] };
        let verbs = ["create", "patch"].iter().chain(granting);
        needed.extend(verbs.map(|verb| (&*kind.plural, kind.group(), key.namespace(), *verb)));
    }
    let review_kind = Kind::of::<SelfSubjectAccessReview>();
    let mut missing = Vec::new();
    for (resource, group, namespace, verb) in needed {
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            namespace: namespace.map(String::from),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
        let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
        let answer = cluster.call(ApiRequest::create(&review_kind, None, &review)?).await?;
        if !serde_json::from_str::<SelfSubjectAccessReview>(&answer)?.status.is_some_and(|status| status.allowed) {
            missing.push(format!("{verb} {resource}"));
        }
    }
    match &missing[..] {
        [] => Ok(()),
        [first @ .., _] if first.len() > 4 => {
            Err(Error::MissingRights(format!("{}, or do {} more things", first[..4].join(", "), missing.len() - 4)))
        }
        all => Err(Error::MissingRights(all.join(", "))),
    }
}
