//! Finds the objects that a pod refers to, directly and through its volumes. The rules are those of Kubernetes' node
//! authorizer, so that a node gets no Secret that the API server would deny it.

use serde_json::Value;

use super::{
    object::{Id, elements, text},
    resource::{RESOURCE_CLAIM, SERVICE_ACCOUNT, VOLUME, VOLUME_CLAIM},
};
use crate::k8s::kind::{CONFIG_MAP, Kind, SECRET};

const DRIVERS_WITH_SECRET_REF: [&str; 7] = ["cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos"];

/// The id that a reference names, unless no object could have that name. Some reference fields accept any text: a
/// slash must not lead into another namespace, and the hub must not wait for an impossible name.
pub fn checked_id(kind: &Kind, namespace: &str, name: &str) -> Option<Id> {
    let is_segment = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['/', '%']);
    (is_segment(name) && (is_segment(namespace) || *kind == VOLUME)).then(|| Id::new(kind, namespace, name))
}

/// Whether a pod can refer to an object of this kind.
pub fn can_be_referenced(id: &Id) -> bool {
    [&*CONFIG_MAP, &*SECRET, &SERVICE_ACCOUNT, &VOLUME_CLAIM, &RESOURCE_CLAIM].iter().any(|kind| id.is(kind))
}

pub fn is_mirror(pod: &Value) -> bool {
    !pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null()
}

pub fn of_pod(pod: &Value) -> Vec<Id> {
    find(pod, true)
}

/// The objects without which the kubelet does not start the pod.
pub fn required_by_pod(pod: &Value) -> Vec<Id> {
    let mut required = find(pod, false);
    required.retain(|id| !id.is(&SERVICE_ACCOUNT));
    required
}

fn find(pod: &Value, with_optional: bool) -> Vec<Id> {
    // A node can create mirror pods itself, so they grant no access.
    if is_mirror(pod) {
        return Vec::new();
    }
    let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
    let mut found = Vec::new();
    let mut add = |kind: &Kind, name: &Value| found.extend(checked_id(kind, text(&metadata["namespace"]), text(name)));
    add(&SERVICE_ACCOUNT, &spec["serviceAccountName"]);
    let name_in = |reference: &Value, field: &str| {
        if with_optional || reference["optional"] != true { reference[field].clone() } else { Value::Null }
    };
    elements(&spec["imagePullSecrets"]).filter(|_| with_optional).for_each(|secret| add(&SECRET, &secret["name"]));
    for claim in elements(&spec["resourceClaims"]).chain(elements(&pod["status"]["resourceClaimStatuses"])) {
        add(&RESOURCE_CLAIM, &claim["resourceClaimName"]);
    }
    add(&RESOURCE_CLAIM, &pod["status"]["extendedResourceClaimStatus"]["resourceClaimName"]);
    for container in
        ["containers", "initContainers", "ephemeralContainers"].iter().flat_map(|list| elements(&spec[list]))
    {
        for source in elements(&container["envFrom"]) {
            add(&CONFIG_MAP, &name_in(&source["configMapRef"], "name"));
            add(&SECRET, &name_in(&source["secretRef"], "name"));
        }
        for variable in elements(&container["env"]) {
            add(&CONFIG_MAP, &name_in(&variable["valueFrom"]["configMapKeyRef"], "name"));
            add(&SECRET, &name_in(&variable["valueFrom"]["secretKeyRef"], "name"));
        }
    }
    for volume in elements(&spec["volumes"]) {
        add(&CONFIG_MAP, &name_in(&volume["configMap"], "name"));
        add(&SECRET, &name_in(&volume["secret"], "secretName"));
        add(&SECRET, &volume["azureFile"]["secretName"]);
        add(&SECRET, &volume["csi"]["nodePublishSecretRef"]["name"]);
        DRIVERS_WITH_SECRET_REF.iter().for_each(|driver| add(&SECRET, &volume[driver]["secretRef"]["name"]));
        for source in elements(&volume["projected"]["sources"]) {
            add(&CONFIG_MAP, &name_in(&source["configMap"], "name"));
            add(&SECRET, &name_in(&source["secret"], "name"));
        }
        add(&VOLUME_CLAIM, &volume["persistentVolumeClaim"]["claimName"]);
        if volume["ephemeral"].is_object() {
            add(&VOLUME_CLAIM, &format!("{}-{}", text(&metadata["name"]), text(&volume["name"])).into());
        }
    }
    found.sort();
    found.dedup();
    found
}

/// The Secrets that a node needs to mount a PersistentVolume. Those of the CSI controller are not among them.
pub fn of_volume(volume: &Value) -> Vec<Id> {
    let spec = &volume["spec"];
    let secret = |namespace: &Value, name: &Value| {
        let namespace = Some(text(namespace)).filter(|namespace| !namespace.is_empty());
        checked_id(&SECRET, namespace.unwrap_or(text(&spec["claimRef"]["namespace"])), text(name))
    };
    let of_csi = ["nodePublishSecretRef", "nodeStageSecretRef", "nodeExpandSecretRef"].map(|field| &spec["csi"][field]);
    let of_drivers = DRIVERS_WITH_SECRET_REF.map(|driver| &spec[driver]["secretRef"]);
    (of_csi.iter().chain(&of_drivers))
        .filter_map(|reference| secret(&reference["namespace"], &reference["name"]))
        .chain(secret(&spec["azureFile"]["secretNamespace"], &spec["azureFile"]["secretName"]))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_impossible_name_refers_to_nothing() {
        let volumes = ["../bank/key", "..", "%NAME%", "mine"].map(|name| json!({"secret": {"secretName": name}}));
        let pod = json!({"metadata": {"namespace": "shop"}, "spec": {"volumes": volumes}});
        assert_eq!(of_pod(&pod), [Id::new(&SECRET, "shop", "mine")]);
    }

    #[test]
    fn an_extended_resource_brings_its_claim() {
        let status = json!({"extendedResourceClaimStatus": {"resourceClaimName": "gpu"}});
        let pod = json!({"metadata": {"namespace": "shop"}, "status": status});
        assert_eq!(of_pod(&pod), [Id::new(&RESOURCE_CLAIM, "shop", "gpu")]);
    }

    #[test]
    fn an_optional_reference_is_not_required() {
        let volumes = [("a", true), ("b", false)]
            .map(|(name, optional)| json!({"configMap": {"name": name, "optional": optional}}));
        let spec = json!({"volumes": volumes, "serviceAccountName": "c", "imagePullSecrets": [{"name": "d"}]});
        let pod = json!({"metadata": {"namespace": "shop"}, "spec": spec});
        assert_eq!((of_pod(&pod).len(), required_by_pod(&pod)), (4, vec![Id::new(&CONFIG_MAP, "shop", "b")]));
    }

    #[test]
    fn a_mirror_pod_grants_nothing() {
        let metadata = json!({"namespace": "shop", "annotations": {"kubernetes.io/config.mirror": ""}});
        assert_eq!(of_pod(&json!({"metadata": metadata, "spec": {"imagePullSecrets": [{"name": "key"}]}})), []);
    }

    #[test]
    fn a_volumes_secret_defaults_to_the_claims_namespace() {
        let volume = json!({"spec": {"claimRef": {"namespace": "shop"}, "rbd": {"secretRef": {"name": "ceph"}}}});
        assert_eq!(of_volume(&volume), [Id::new(&SECRET, "shop", "ceph")]);
    }
}
