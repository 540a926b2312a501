//! The settings of each type of DnsProvider.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AddressType, ServiceType, schema};

/// Settings of the built-in server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuiltinProvider {
    /// The host names for the zones' NS records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 254)))]
    pub nameservers: Vec<String>,
    /// The addresses or ranges that may transfer the zones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 49)), extend("x-kubernetes-validations" = [{
        "rule": "self.all(client, isIP(client) || isCIDR(client))",
        "message": "each entry must be an IP address or a range such as 192.0.2.0/24",
    }]))]
    pub allow_transfer: Vec<String>,
    /// The secondary servers to notify of each change, as host or host:port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 260)))]
    pub notify: Vec<String>,
}

/// Settings for RFC 2136 dynamic updates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rfc2136Provider {
    /// The primary server, as host or host:port.
    #[schemars(length(min = 1, max = 260))]
    pub server: String,
    /// The key that signs updates. Without a key, updates are unsigned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tsig: Option<Tsig>,
}

/// A TSIG key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tsig {
    /// The key's name at the server.
    #[schemars(length(min = 1, max = 254))]
    pub key_name: String,
    /// The key's algorithm, such as hmac-sha256 or hmac-sha512.
    #[serde(default = "default_algorithm")]
    #[schemars(length(min = 1, max = 64))]
    pub algorithm: String,
    /// The Secret that holds the key, in base64 as in the server's own configuration.
    pub secret_ref: SecretKeyRef,
}

fn default_algorithm() -> String {
    "hmac-sha256".into()
}

/// Settings for a Consul catalog.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConsulProvider {
    /// The HTTP API, such as http://consul:8500.
    #[schemars(length(min = 1, max = 2048))]
    pub address: String,
    /// The Secret that holds the ACL token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKeyRef>,
    /// A Secret with ca.crt to verify the server, and tls.crt and tls.key if the server requires a client certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<SecretRef>,
    /// The synthetic Consul node that holds the service instances. By default its name is derived from the owner ID.
    /// It must not be the name of a Consul agent.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub node_name: String,
    /// The name to expect in the server's certificate, such as server.dc1.consul. By default, the address's host.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub tls_server_name: String,
    /// The datacenter. By default, that of the agent at the address.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub datacenter: String,
    /// The namespace in Consul Enterprise.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub namespace: String,
    /// The admin partition in Consul Enterprise.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub partition: String,
    /// Creates a DnsBinding for each matching Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_services: Option<SyncServices>,
}

/// The Services to register in Consul.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SyncServices {
    /// Selects the Services. By default, all Services of the serviceTypes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// The Consul service's name. It may use {service} and {namespace}.
    #[serde(default = "default_name_template")]
    #[schemars(length(min = 1, max = 253))]
    pub name_template: String,
    /// The types of Service to register. By default only NodePort. A ClusterIP Service is registered at its endpoints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 3))]
    pub service_types: Option<Vec<ServiceType>>,
    /// Which of a node's addresses a NodePort Service is registered at. The default is Internal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address_type: Option<AddressType>,
    /// Tags for every instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 255)))]
    pub tags: Vec<String>,
    /// Lets the annotation consul.hashicorp.com/service-name replace the nameTemplate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_rename: bool,
    /// Lets the annotation consul.hashicorp.com/service-sync add a Service that the selector leaves out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_opt_in: bool,
    /// Registers a Service with several ports once, as consul-k8s does: with its first port, or with the port in the
    /// annotation consul.hashicorp.com/service-port. By default each port is a Consul service of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub single_port: bool,
}

fn default_name_template() -> String {
    "{service}".into()
}

/// Settings for Amazon Route 53.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route53Provider {
    /// The hosted zone's ID.
    #[serde(rename = "hostedZoneID")]
    #[schemars(length(min = 1, max = 64))]
    pub hosted_zone_id: String,
    /// The AWS region, which chooses the partition.
    #[serde(default = "default_region")]
    #[schemars(length(min = 1, max = 64))]
    pub region: String,
    /// A URL to use in place of Amazon's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 2048))]
    pub endpoint: String,
    /// A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. By default the standard credential chain is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials_secret_ref: Option<SecretRef>,
    /// Publishes the host name of an AWS service, such as a load balancer, as an alias record, as external-dns does.
    /// By default it is a CNAME, unless the name is the zone's apex or has an alias record already.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prefer_alias: bool,
}

fn default_region() -> String {
    "us-east-1".into()
}

/// Settings for DNSEndpoint objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsEndpointProvider {
    /// Ends SRV targets with a dot, which external-dns 0.22 requires and releases up to 0.20 reject.
    #[serde(default = "schema::yes")]
    pub srv_final_dot: bool,
}

/// Settings for Cloudflare.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudflareProvider {
    /// The zone's ID.
    #[serde(rename = "zoneID")]
    #[schemars(length(min = 1, max = 64))]
    pub zone_id: String,
    /// The Secret that holds an API token with the permissions Zone Read and DNS Edit.
    pub token_secret_ref: SecretKeyRef,
    /// Sends the traffic of A, AAAA and CNAME records through Cloudflare's proxy.
    #[serde(default)]
    pub proxied: bool,
    /// A URL to use in place of Cloudflare's, which is https://api.cloudflare.com/client/v4.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 2048))]
    pub endpoint: String,
}

/// Settings for one of external-dns's webhook providers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebhookProvider {
    /// The server's URL. The protocol has no authentication, so run the server in the operator's pod.
    #[serde(default = "default_webhook_url")]
    #[schemars(length(min = 1, max = 2048))]
    pub url: String,
}

fn default_webhook_url() -> String {
    "http://localhost:8888".into()
}

/// A Secret in the operator's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// One value of a Secret in the operator's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The key within the Secret.
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}
