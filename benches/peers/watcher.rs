//! What kube's `watcher` would cost in place of Moorline's own watch, and what it does after a restore of etcd.

use std::{
    env,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api,
    core::{ApiResource, DynamicObject, DynamicResourceScope},
    runtime::watcher::{self, Config, Event},
};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, json, value::RawValue};
use support::{
    TOKIO,
    cluster::{Cluster, client_for},
};

use crate::{
    load,
    measure::{self, Table},
    tenants,
};

/// Makes the benchmark's binary list once and exit, so that each list has a process whose peak memory is its own.
pub const CHILD: &str = "MOORLINE_BENCH_WATCHER";

/// The cheapest form in which `watcher` can pass objects to Moorline's caches: their JSON, with a name and a version.
#[derive(Clone, Debug)]
struct RawObject {
    metadata: ObjectMeta,
    _json: Box<RawValue>,
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            name: Option<String>,
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Metadata { name, resource_version } =
            serde_json::from_str::<Object>(json.get()).map_err(D::Error::custom)?.metadata;
        Ok(Self { metadata: ObjectMeta { name, resource_version, ..ObjectMeta::default() }, _json: json })
    }
}

impl kube::Resource for RawObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

type Events = BoxStream<'static, watcher::Result<Event<RawObject>>>;

fn watch(kubeconfig: &Path, kind: &str, config: Config) -> Events {
    let resource = match kind {
        "Node" => ApiResource::erase::<Node>(&()),
        _ => ApiResource::erase::<moorline::api::DnsBinding>(&()),
    };
    watcher::watcher(Api::all_with(client_for(kubeconfig), &resource), config).boxed()
}

/// The arguments are a kubeconfig, a kind and a page size. The page size 0 asks for the API server's cached list.
pub fn list_in_child() {
    let [kubeconfig, kind, page_size] = [1, 2, 3].map(|index| env::args().nth(index).unwrap());
    let config = match page_size.parse().unwrap() {
        0 => Config { page_size: None, ..Config::default() }.any_semantic(),
        size => Config::default().page_size(size),
    };
    let mut events = watch(Path::new(&kubeconfig), &kind, config);
    let (before, started) = (measure::own_peak_kib(), Instant::now());
    while !matches!(TOKIO.block_on(events.next()).unwrap().unwrap(), Event::InitDone) {}
    print!("{} more, in {}", measure::mib(measure::own_peak_kib() - before), measure::seconds(started.elapsed()));
}

fn list(cluster: &Cluster, kind: &str, page_size: u32) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.env(CHILD, "1").arg(&cluster.admin_kubeconfig).args([kind, &page_size.to_string()]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Follows the events until the Node `name` appears, and returns the names seen on the way.
fn names_until(events: &mut Events, name: &str) -> Vec<String> {
    let mut names = Vec::new();
    while names.last().is_none_or(|last| last != name) {
        match TOKIO.block_on(events.next()).unwrap() {
            Ok(Event::Apply(node) | Event::InitApply(node)) => names.extend(node.metadata.name),
            Ok(_) => {}
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
    names
}

/// The watcher is not polled during the restore, as if its process were paused or waiting out a backoff.
fn sees_a_node_made_after_a_restore() -> bool {
    let mut cluster = load::cluster();
    let add = |cluster: &Cluster, name: &str| drop(cluster.add_node(name, "192.0.2.1", &json!({})));
    let write = |cluster: &Cluster, count| {
        let filler: Value = json!({"metadata": {"generateName": "filler-"}});
        load::in_parallel(count, |_| drop(cluster.create("/api/v1/namespaces/default/configmaps", &filler)));
    };
    let snapshot = cluster.snapshot_etcd();
    write(&cluster, 200);
    add(&cluster, "lost");
    let mut events = watch(&cluster.admin_kubeconfig, "Node", Config::default());
    names_until(&mut events, "lost");
    cluster.restore_etcd(&snapshot);
    add(&cluster, "new");
    write(&cluster, 400);
    add(&cluster, "last");
    names_until(&mut events, "last").iter().any(|name| name == "new")
}

pub fn run(table: &mut Table) {
    let mut row = |measure: String, reading: String| table.row(&measure, String::new(), format!("watcher: {reading}"));
    let cluster = load::cluster();
    load::in_parallel(5000, |number| load::add_bulky_node(&cluster, number, &json!({})));
    cluster.add_namespace("tenant");
    tenants::large_objects(&cluster);
    for page_size in [500, 50, 10] {
        row(format!("A list of 5,000 bulky Nodes, in pages of {page_size}"), list(&cluster, "Node", page_size));
        row(format!("of 1,000 large bindings, in pages of {page_size}"), list(&cluster, "DnsBinding", page_size));
    }
    row("of the Nodes, from the API server's cache".into(), list(&cluster, "Node", 0));
    drop(cluster);
    let reading = if sees_a_node_made_after_a_restore() { "seen" } else { "missed" };
    row("A Node that is made after a restore of etcd".into(), reading.into());
}
