//! What each place should hold, worked out from the cluster by the rules in the docs.
//!
//! It uses no code of the product and reads no status that the product writes. It knows only what the churn makes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use support::cluster::{condition, items, text};

use super::{
    Facts,
    churn::{BINDINGS, FLANNEL, NODES},
    scenario::{Backend, Scenario},
    stage::{FOREIGN_INSTANCE, FOREIGN_RECORDS, Stage},
};

const PODS: &str = "/api/v1/pods";
const SECRETS: &str = "/api/v1/secrets";
const CONFIG_MAPS: &str = "/api/v1/configmaps";
const SERVICES: &str = "/api/v1/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
/// The kinds that are compared in an edge node's copy.
pub const COPIED: [&str; 6] = [NODES, PODS, SECRETS, CONFIG_MAPS, SERVICES, SLICES];

pub struct Model {
    scenario: Scenario,
    objects: BTreeMap<&'static str, Vec<Value>>,
}

/// One published name, without its zone.
struct Entry {
    label: String,
    values: Vec<String>,
    port: u64,
    is_node_port: bool,
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// The whole object, but for what a copy leaves out.
pub fn object_fact(path: &str, object: &Value) -> String {
    let mut object = object.clone();
    let drop_fields = |from: &mut Value, fields: &[&str]| {
        from.as_object_mut().unwrap().retain(|field, _| !fields.contains(&field.as_str()));
    };
    drop_fields(&mut object, &["apiVersion", "kind"]);
    drop_fields(&mut object["metadata"], &["resourceVersion", "managedFields"]);
    for condition in object.pointer_mut("/status/conditions").and_then(Value::as_array_mut).into_iter().flatten() {
        drop_fields(condition, &["lastHeartbeatTime"]);
    }
    object.sort_all_objects();
    format!("{path}/{} {object}", name(&object))
}

pub fn foreign_records() -> Facts {
    FOREIGN_RECORDS.map(|record| record.join(" ")).into()
}

pub fn foreign_instance() -> String {
    let (service, address, port) = FOREIGN_INSTANCE;
    format!("{service} {address} {port}")
}

fn address(node: &Value) -> String {
    text(&node["status"]["addresses"][0]["address"]).into()
}

fn announced<'a>(node: &'a Value, key: &str) -> &'a str {
    text(&node["metadata"]["annotations"][format!("{FLANNEL}/{key}")])
}

fn service_of(slice: &Value) -> &str {
    text(&slice["metadata"]["labels"]["kubernetes.io/service-name"])
}

impl Model {
    pub fn read(Stage { cluster, scenario, .. }: &Stage) -> Result<Self, String> {
        let list = |path: &'static str| match cluster.request("GET", path, &Value::Null) {
            Ok(list) => Ok((path, items(&list["items"]).cloned().collect())),
            Err((_, error)) => Err(format!("{path} cannot be listed: {error}")),
        };
        let objects = COPIED.into_iter().chain([BINDINGS]).map(list).collect::<Result<_, _>>()?;
        Ok(Self { scenario: *scenario, objects })
    }

    fn all(&self, path: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.objects[path].iter()
    }

    /// There should be none: the pool has room for every node, and each has an agent or is created with its announcement.
    pub fn nodes_left_out(&self) -> Vec<String> {
        let families = self.scenario.families;
        let is_left_out = |node: &&Value| {
            items(&node["spec"]["podCIDRs"]).count() != families.len()
                || families.iter().any(|family| announced(node, family.annotations()[0]).is_empty())
        };
        self.all(NODES)
            .filter(is_left_out)
            .map(|node| format!("{} has no subnet or announcement", name(node)))
            .collect()
    }

    /// The Ready ones among those selected, or all of them if none is.
    fn published_nodes(&self, selector: &Value) -> Vec<&Value> {
        let site = &selector["matchLabels"]["site"];
        let selected = self.all(NODES).filter(|node| site.is_null() || node["metadata"]["labels"]["site"] == *site);
        let (ready, others): (Vec<_>, Vec<_>) = selected.partition(|node| condition(node, "Ready")["status"] == "True");
        if ready.is_empty() { others } else { ready }
    }

    fn entries(&self) -> Vec<Entry> {
        self.all(BINDINGS).flat_map(|binding| self.entries_of(binding)).collect()
    }

    fn entries_of(&self, binding: &Value) -> Vec<Entry> {
        let mut entries = Vec::new();
        let (source, label) = (&binding["spec"]["source"], text(&binding["spec"]["names"][0]));
        let label = label.split('.').next().unwrap();
        let plain = |label: &str, values| Entry { label: label.into(), values, port: 0, is_node_port: false };
        let nodes = self.published_nodes(&source["nodes"]["selector"]).into_iter();
        if label.contains("{node}") {
            entries.extend(nodes.map(|node| plain(&label.replace("{node}", name(node)), vec![address(node)])));
        } else if source["nodes"].is_object() {
            entries.push(plain(label, nodes.map(address).collect()));
        } else if source["targets"].is_array() {
            entries.push(plain(label, items(&source["targets"]).map(|target| text(target).into()).collect()));
        } else if let Some(service) = self.all(SERVICES).find(|found| name(found) == source["service"]["name"]) {
            let (spec, port) = (&service["spec"], &service["spec"]["ports"][0]);
            let is_node_port = spec["type"] == "NodePort";
            let values = match text(&spec["clusterIP"]) {
                _ if is_node_port => nodes.map(address).collect(),
                "None" => self.ready_endpoints(name(service)),
                cluster_ip => vec![cluster_ip.into()],
            };
            let port = port[if is_node_port { "nodePort" } else { "port" }].as_u64().unwrap();
            entries.push(Entry { port, is_node_port, ..plain(label, values) });
        }
        entries.retain(|entry| !entry.values.is_empty());
        entries
    }

    /// Those that have nothing to publish, or that ask for a stranger's name. They are named as in `moorline status`.
    pub fn broken_bindings(&self) -> Facts {
        let is_broken =
            |binding: &&Value| name(binding).starts_with("stranger-") || self.entries_of(binding).is_empty();
        self.all(BINDINGS).filter(is_broken).map(|binding| format!("DnsBinding default/{}", name(binding))).collect()
    }

    fn ready_endpoints(&self, service: &str) -> Vec<String> {
        let slices = self.all(SLICES).filter(|slice| service_of(slice) == service);
        let ready = slices.flat_map(|slice| items(&slice["endpoints"])).filter(|e| e["conditions"]["ready"] == true);
        ready.map(|endpoint| text(&endpoint["addresses"][0]).into()).collect()
    }

    pub fn built_in_zone(&self) -> Facts {
        self.entries().iter().flat_map(records).collect()
    }

    /// Foreign records keep their names, and each of Moorline's names has an ownership marker.
    pub fn external_zone(&self) -> Facts {
        let mut ours = self.built_in_zone();
        ours.retain(|record| !record.starts_with("stranger-"));
        let markers = ours.iter().map(|record| format!("_moorline.{} TXT ours", record.split(' ').next().unwrap()));
        markers.chain(ours.clone()).chain(foreign_records()).collect()
    }

    pub fn catalog(&self) -> Facts {
        let mut instances = Facts::from([foreign_instance()]);
        for Entry { label, values, port, .. } in self.entries() {
            instances.extend(values.iter().map(|value| format!("{label} {value} {port}")));
        }
        instances
    }

    pub fn routes(&self, own: &str) -> Facts {
        let mut facts = Facts::new();
        for (node, family) in self.all(NODES).flat_map(|node| self.scenario.families.iter().map(move |f| (node, f))) {
            let mut subnets = items(&node["spec"]["podCIDRs"]).map(text);
            let Some(subnet) = subnets.find(|subnet| subnet.contains(family.pick('.', ':'))) else { continue };
            let first_address = subnet.split('/').next().unwrap();
            let [address, data] = family.annotations().map(|key| announced(node, key));
            match (self.scenario.backend, name(node) == own) {
                (Backend::HostGw, true) => {}
                (_, true) => facts.extend([format!("address {first_address}")]),
                (Backend::HostGw, false) => facts.extend([format!("route {subnet} {address} eth0")]),
                (Backend::Wireguard, false) => facts.extend([format!("route {subnet} {first_address} moorline.wg")]),
                (Backend::Vxlan, false) => {
                    let data: Value = serde_json::from_str(data).unwrap_or_default();
                    let mac = text(&data["VtepMAC"]);
                    facts.insert(format!("route {subnet} {first_address} {}", family.vxlan_device()));
                    facts.insert(format!("neighbour {first_address} {mac}"));
                    facts.insert(format!("forward {mac} {address}"));
                }
            }
        }
        facts
    }

    pub fn copy(&self, node: &str) -> Facts {
        let is_own = |pod: &Value| pod["spec"]["nodeName"] == node;
        let volumes = self.all(PODS).filter(|pod| is_own(pod)).flat_map(|pod| items(&pod["spec"]["volumes"]));
        let mounted: BTreeSet<_> = volumes
            .flat_map(|volume| [&volume["secret"]["secretName"], &volume["configMap"]["name"]])
            .map(text)
            .collect();
        let in_scope =
            |service: &&Value| name(service) == "kubernetes" || service["metadata"]["labels"]["edge"] == "yes";
        let services: BTreeSet<_> = self.all(SERVICES).filter(in_scope).map(name).collect();
        let belongs = |(path, object): &(&str, &Value)| match *path {
            NODES => name(object) == node,
            PODS => is_own(object),
            SERVICES => services.contains(name(object)),
            SLICES => services.contains(service_of(object)),
            _ => mounted.contains(name(object)),
        };
        let objects = COPIED.into_iter().flat_map(|path| self.all(path).map(move |object| (path, object)));
        objects.filter(belongs).map(|(path, object)| object_fact(path, object)).collect()
    }
}

fn records(Entry { label, values, port, is_node_port }: &Entry) -> Vec<String> {
    let record = |value: &String| match value.parse() {
        Ok(std::net::IpAddr::V4(_)) => format!("{label} A {value}"),
        Ok(std::net::IpAddr::V6(_)) => format!("{label} AAAA {value}"),
        Err(_) => format!("{label} CNAME {value}."),
    };
    values.iter().map(record).chain(is_node_port.then(|| format!("_http._tcp.{label} SRV {port} {label}"))).collect()
}
