//! The released items of `moorline::api`. This file stops compiling when one is removed or changes its type.

use std::{
    fmt::{Debug, Display},
    hash::Hash,
    net::{Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{LocalObjectReference, ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, ObjectMeta, Time},
};
use kube::CustomResourceExt;
use moorline::api::*;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

/// The traits that every type has, and those in brackets.
macro_rules! implements {
    ($name:ident [$($more:path),*]) => {
        const _: fn() = {
            fn check<T: Clone + Debug + PartialEq + Send + Sync + Serialize + DeserializeOwned + JsonSchema $(+ $more)*>() {}
            check::<$name>
        };
    };
}

macro_rules! structs {
    ($($name:ident $traits:tt { $($field:ident: $type:ty),* $(,)? })*) => {$(
        implements!($name $traits);
        const _: fn($name) = |value| { $(let _: $type = value.$field;)* };
    )*};
}

macro_rules! enums {
    ($($name:ident $traits:tt { $($variant:ident),* })*) => {$(
        implements!($name $traits);
        const _: &[$name] = &[$($name::$variant),*];
    )*};
}

structs! {
    DnsBinding [] { metadata: ObjectMeta, spec: DnsBindingSpec, status: Option<DnsBindingStatus> }
    DnsProvider [] { metadata: ObjectMeta, spec: DnsProviderSpec, status: Option<DnsProviderStatus> }
    EdgeSync [] { metadata: ObjectMeta, spec: EdgeSyncSpec, status: Option<EdgeSyncStatus> }
    MoorlineConfig [] { metadata: ObjectMeta, spec: MoorlineConfigSpec, status: Option<MoorlineConfigStatus> }
    SubnetLease [] { metadata: ObjectMeta, spec: SubnetLeaseSpec, status: Option<SubnetLeaseStatus> }
    SubnetPool [] { metadata: ObjectMeta, spec: SubnetPoolSpec, status: Option<SubnetPoolStatus> }
    DnsBindingSpec [] {
        names: Vec<String>, provider: Option<String>, ttl: u32, source: DnsSource, when_none_ready: WhenNoneReady,
        max_addresses: u32, tags: Vec<String>, suspend: bool, shared: bool,
    }
    DnsSource [Default] {
        nodes: Option<NodesSource>, service: Option<ServiceSource>, alias: Option<String>,
        targets: Option<Vec<String>>,
    }
    NodesSource [] { selector: Option<LabelSelector>, address_type: AddressType, ready_only: bool }
    ServiceSource [Default] { name: String, node_selector: Option<LabelSelector>, address_type: AddressType }
    DnsBindingStatus [Default] {
        observed_generation: Option<i64>, records: Vec<PublishedRecord>, record_count: u32, value_count: u32,
        held_names: Vec<String>, problems: Vec<NameProblem>, conditions: Vec<Condition>,
    }
    PublishedRecord [Default] {
        name: String, type_: String, provider: String, ttl: u32, values: Vec<String>, count: u32,
    }
    NameProblem [Default] { name: String, reason: String, message: String }
    DnsProviderSpec [Default] {
        zones: Vec<String>, namespace_selector: LabelSelector, allowed_names: Option<Vec<String>>,
        adopt: Option<Adoption>, deletion_policy: DeletionPolicy, dry_run: bool, resync_interval: Option<Duration>,
        builtin: Option<BuiltinProvider>, rfc2136: Option<Rfc2136Provider>, consul: Option<ConsulProvider>,
        route53: Option<Route53Provider>, dns_endpoint: Option<DnsEndpointProvider>,
    }
    Adoption [Default] { owners: Vec<String>, txt_prefix: String, txt_suffix: String, wildcard_replacement: String }
    BuiltinProvider [Default] { nameservers: Vec<String>, allow_transfer: Vec<String>, notify: Vec<String> }
    Rfc2136Provider [Default] { server: String, tsig: Option<Tsig> }
    Tsig [] { key_name: String, algorithm: String, secret_ref: SecretKeyRef }
    ConsulProvider [Default] {
        address: String, token_secret_ref: Option<SecretKeyRef>, tls_secret_ref: Option<SecretRef>, node_name: String,
        sync_services: Option<SyncServices>,
    }
    SyncServices [] { selector: Option<LabelSelector>, name_template: String }
    Route53Provider [] {
        hosted_zone_id: String, region: String, endpoint: String, credentials_secret_ref: Option<SecretRef>,
    }
    DnsEndpointProvider [] { srv_final_dot: bool }
    SecretRef [Default] { name: String }
    SecretKeyRef [Default] { name: String, key: String }
    DnsProviderStatus [Default] {
        observed_generation: Option<i64>, type_: Option<String>, record_count: u32, zones: Vec<ZoneStatus>,
        conditions: Vec<Condition>,
    }
    ZoneStatus [Default] { name: String, serial: u32, digest: String }
    EdgeSyncSpec [] {
        node_selector: LabelSelector, services: ServiceScope, extra: Vec<ExtraObjects>, autonomy: Autonomy,
    }
    ServiceScope [Default] {
        namespace_selector: Option<LabelSelector>, selector: Option<LabelSelector>, backend_pods: bool,
    }
    ExtraObjects [Default] {
        api_version: String, kind: String, namespace: Option<String>, name: Option<String>,
        selector: Option<LabelSelector>,
    }
    Autonomy [Copy, Eq, Default] { toleration_seconds: u32 }
    EdgeSyncStatus [Default] {
        observed_generation: Option<i64>, nodes: NodeCounts, lagging: Vec<LaggingNode>, conditions: Vec<Condition>,
    }
    NodeCounts [Copy, Default, Eq] { selected: u32, connected: u32, in_sync: u32 }
    LaggingNode [] { name: String, reason: String, since: Time }
    MoorlineConfigSpec [Default] { network: Option<NetworkConfig>, dns: Option<DnsConfig>, edge: Option<EdgeConfig> }
    NetworkConfig [Default] {
        agent: Option<AgentConfig>, backend: Option<Backend>, vni: Option<u32>, port: Option<u16>,
        direct_routing: Option<bool>, mtu: Option<u16>, masquerade: Option<bool>, cluster_cidrs: Option<Vec<Cidr>>,
        non_masquerade_cidrs: Option<Vec<Cidr>>, lease_duration: Option<Duration>,
    }
    AgentConfig [Default] {
        enabled: Option<bool>, node_selector: Option<LabelSelector>, iface: Option<String>,
        cni_conf_dir: Option<String>, cni_bin_dir: Option<String>, tolerations: Option<Vec<Toleration>>,
        resources: Option<ResourceRequirements>, image_pull_secrets: Option<Vec<LocalObjectReference>>,
    }
    DnsConfig [Default] {
        zone: Option<String>, owner_id: Option<String>, annotations: Option<Vec<AnnotationStyle>>,
        service_type: Option<ServiceType>,
    }
    EdgeConfig [Default] { hub_urls: Option<Vec<String>>, service_type: Option<ServiceType> }
    MoorlineConfigStatus [Default] {
        observed_generation: Option<i64>, effective: Option<MoorlineConfigSpec>, agents: Option<AgentCounts>,
        conditions: Vec<Condition>,
    }
    AgentCounts [Copy, Default, Eq] { desired: u32, ready: u32, updated: u32 }
    SubnetLeaseSpec [Default] { subnets: Vec<Cidr> }
    SubnetLeaseStatus [Default] {
        observed_generation: Option<i64>, subnets: Vec<Cidr>, pool: Option<String>, public_ip: Option<Ipv4Addr>,
        public_ipv6: Option<Ipv6Addr>, backend: Option<AnnouncedBackend>, node_missing_since: Option<Time>,
        conditions: Vec<Condition>,
    }
    AnnouncedBackend [Default] { type_: String, data: Option<String>, data_v6: Option<String> }
    SubnetPoolSpec [Default] {
        cidrs: Vec<Cidr>, node_mask_size: NodeMaskSize, node_selector: Option<LabelSelector>, priority: i32,
        exclude: Vec<Cidr>, disabled: bool, release_after: Duration,
    }
    NodeMaskSize [Copy, Eq, Default] { ipv4: u8, ipv6: u8 }
    SubnetPoolStatus [Default] {
        observed_generation: Option<i64>, ipv4: Option<PoolUsage>, ipv6: Option<PoolUsage>, conditions: Vec<Condition>,
    }
    PoolUsage [Copy, Default, Eq] { capacity: u64, allocated: u64 }
}

enums! {
    AddressType [Copy, Default, Eq, Hash] { Internal, External, ExternalThenInternal }
    WhenNoneReady [Copy, Default, Eq, Hash] { PublishAll, Withdraw }
    DeletionPolicy [Copy, Default, Eq, Hash] { Delete, Retain }
    Backend [Copy, Default, Eq, Hash] { Vxlan, HostGw }
    AnnotationStyle [Copy, Eq, Hash] { Kops, ExternalDns }
    ServiceType [Copy, Default, Eq, Hash] { ClusterIP, NodePort, LoadBalancer }
}

implements!(Cidr [Copy, Ord, Hash, Display, FromStr<Err = String>, TryFrom<String>, From<IpNet>]);
implements!(Duration [Copy, Default, Ord, Display, FromStr<Err = String>, TryFrom<String>, Into<String>]);
const _: fn(Cidr) -> IpNet = Cidr::net;
const _: fn(Duration) -> std::time::Duration = From::from;
const _: fn() -> std::process::ExitCode = moorline::main;

#[test]
fn the_released_types_name_the_released_resources() {
    fn resource<Spec, T: CustomResourceExt + kube::Resource>(_new: fn(&str, Spec) -> T) -> String {
        let resource = T::api_resource();
        assert_eq!(resource.api_version, "moorline.dev/v1alpha1");
        resource.plural
    }
    let plurals = [
        resource(DnsBinding::new),
        resource(DnsProvider::new),
        resource(EdgeSync::new),
        resource(MoorlineConfig::new),
        resource(SubnetLease::new),
        resource(SubnetPool::new),
    ];
    assert_eq!(plurals, ["dnsbindings", "dnsproviders", "edgesyncs", "moorlineconfigs", "subnetleases", "subnetpools"]);
}
