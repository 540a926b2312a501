//! The admission policy that restricts each agent to its own Node and subnet claims.
//!
//! RBAC cannot do that, because all agents share one service account. But each agent's token names its node.

use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec, Validation,
    Variable,
};
use serde::Serialize;

use super::object::Ownable;
use crate::{
    install::AGENT,
    wellknown::{agent_report, flannel, path_report},
};

/// A CEL expression that is true if, in the map at `path`, only keys that satisfy `may_change` have changed.
/// An allowlist also covers the fields that later Kubernetes releases add.
fn only_changes(path: &str, may_change: &str) -> String {
    let [old, new] = ["oldObject", "object"].map(|object| format!("dyn({object}).?{path}.orValue({{}})"));
    format!(
        "{new}.all(key, {may_change} || (key in {old} && {old}[key] == {new}[key])) && \
         {old}.all(key, {may_change} || key in {new})"
    )
}

pub fn policy(namespace: &str) -> ValidatingAdmissionPolicy {
    let other_conditions = |object| {
        format!("dyn({object}).?status.?conditions.orValue([]).filter(each, each.type != 'NetworkUnavailable')")
    };
    let node_checks = [
        "object.metadata.name == variables.node".into(),
        only_changes("metadata", "key in ['annotations', 'managedFields']"),
        only_changes(
            "metadata.?annotations",
            &format!(
                "key.startsWith('{}') || key in ['{}', '{}']",
                flannel::PREFIX,
                agent_report::ANNOTATION,
                path_report::ANNOTATION
            ),
        ),
        only_changes("spec", "false"),
        only_changes("status", "key == 'conditions'"),
        format!("{} == {}", other_conditions("object"), other_conditions("oldObject")),
    ];
    let claim_checks = [
        "object.metadata.name.startsWith('subnet-')".into(),
        "dyn(oldObject).spec.?holderIdentity.orValue('') == variables.node".into(),
        only_changes("metadata", "key == 'managedFields'"),
        only_changes("spec", "key in ['renewTime', 'leaseDurationSeconds']"),
    ];
    let validation = |expression: String, message: &str| Validation {
        expression,
        message: Some(message.into()),
        reason: Some("Forbidden".into()),
        message_expression: None,
    };
    let only_for =
        |resource, checks: &[String]| format!("request.resource.resource != '{resource}' || ({})", checks.join(" && "));
    let rule = |group: &str, resources: &[&str]| NamedRuleWithOperations {
        api_groups: Some(vec![group.into()]),
        api_versions: Some(vec!["*".into()]),
        operations: Some(vec!["*".into()]),
        resources: Some(resources.iter().map(|resource| (*resource).into()).collect()),
        ..NamedRuleWithOperations::default()
    };
    let rules = vec![rule("", &["nodes", "nodes/status"]), rule("coordination.k8s.io", &["leases"])];
    let spec = ValidatingAdmissionPolicySpec {
        failure_policy: Some("Fail".into()),
        match_constraints: Some(MatchResources { resource_rules: Some(rules), ..MatchResources::default() }),
        match_conditions: Some(vec![MatchCondition {
            name: "is-an-agent".into(),
            expression: format!("request.userInfo.username == 'system:serviceaccount:{namespace}:{AGENT}'"),
        }]),
        variables: Some(vec![Variable {
            name: "node".into(),
            expression: "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')".into(),
        }]),
        validations: Some(vec![
            validation("variables.node != ''".into(), "an agent's token must be bound to its pod or to its Node"),
            validation("request.operation == 'UPDATE'".into(), "an agent may not create or delete objects"),
            validation(
                only_for("nodes", &node_checks),
                "an agent may change only its own Node's flannel annotations, reports and NetworkUnavailable",
            ),
            validation(
                only_for("leases", &claim_checks),
                "an agent may change only the renew time and duration of its own node's claims",
            ),
        ]),
        ..ValidatingAdmissionPolicySpec::default()
    };
    ValidatingAdmissionPolicy { spec: Some(spec), ..ValidatingAdmissionPolicy::default() }
}

pub fn binding() -> ValidatingAdmissionPolicyBinding {
    let spec = ValidatingAdmissionPolicyBindingSpec {
        policy_name: Some(AGENT.into()),
        validation_actions: Some(vec!["Deny".into()]),
        ..ValidatingAdmissionPolicyBindingSpec::default()
    };
    ValidatingAdmissionPolicyBinding { spec: Some(spec), ..ValidatingAdmissionPolicyBinding::default() }
}

impl Ownable for ValidatingAdmissionPolicy {
    fn enforced_fields(&self) -> impl Serialize {
        &self.spec
    }

    fn revert_to(&mut self, desired: &Self) {
        self.spec.clone_from(&desired.spec);
    }
}

impl Ownable for ValidatingAdmissionPolicyBinding {
    fn enforced_fields(&self) -> impl Serialize {
        &self.spec
    }

    fn revert_to(&mut self, desired: &Self) {
        self.spec.clone_from(&desired.spec);
    }
}
