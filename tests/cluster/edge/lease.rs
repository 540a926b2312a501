//! Renewals of the node's Lease, most of which go through the hub.

use prost::Message;
use serde_json::json;
use support::{cluster::text, link::State, wait};

use super::site::{NODE, Site};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const THE_KUBELET: &str = "kubelet";
const THE_OPERATOR: &str = "moorline";

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "1")]
    type_meta: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    lease: Vec<u8>,
}

#[derive(Message)]
struct Lease {
    #[prost(message, optional, tag = "2")]
    spec: Option<Spec>,
}

#[derive(Message)]
struct Spec {
    #[prost(int32, tag = "2")]
    duration: i32,
    #[prost(message, optional, tag = "4")]
    renew_time: Option<Time>,
}

#[derive(Message)]
struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

/// Like a kubelet, it bases each renewal on the answer to the last one.
struct Kubelet<'a> {
    site: &'a Site,
    path: String,
    latest: Vec<u8>,
    clock: i64,
    duration: i32,
}

impl<'a> Kubelet<'a> {
    fn start(site: &'a Site) -> Self {
        let lease = json!({"metadata": {"name": NODE}, "spec": {"holderIdentity": NODE}});
        assert_eq!(site.local.write("POST", LEASES, &lease).0, 201);
        let mut kubelet = Self { site, path: format!("{LEASES}/{NODE}"), latest: Vec::new(), clock: 0, duration: 40 };
        kubelet.read();
        kubelet
    }

    fn read(&mut self) {
        self.latest = self.site.local.send_protobuf("GET", &self.path, Vec::new()).1;
    }

    fn try_renew(&mut self) -> u16 {
        self.clock += 10;
        let mut envelope = Envelope::decode(&self.latest[4..]).unwrap();
        let renew_time = Some(Time { seconds: self.clock, nanos: 123_456_000 });
        // Protobuf merges a field that occurs twice.
        envelope.lease.extend(Lease { spec: Some(Spec { duration: self.duration, renew_time }) }.encode_to_vec());
        let (code, answer) =
            self.site.local.send_protobuf("PUT", &self.path, [b"k8s\0", &*envelope.encode_to_vec()].concat());
        self.latest = answer;
        code
    }

    /// Checks that the cluster has the renewal, and returns who wrote it there.
    #[track_caller]
    fn renew(&mut self) -> String {
        assert_eq!(self.try_renew(), 200);
        let lease = self.site.cluster.get(&self.path);
        let time = k8s_openapi::jiff::Timestamp::new(self.clock, 123_456_000).unwrap().to_string();
        let expected = json!({"holderIdentity": NODE, "leaseDurationSeconds": self.duration, "renewTime": time});
        assert_eq!(lease["spec"], expected);
        let mut managers = lease["metadata"]["managedFields"].as_array().unwrap().iter();
        let writer = managers.find(|manager| !manager["fieldsV1"]["f:spec"]["f:renewTime"].is_null()).unwrap();
        text(&writer["manager"]).into()
    }
}

#[test]
fn the_hub_renews_a_lease_and_the_node_does_whenever_the_hub_cannot() {
    let mut site = Site::start();
    let counts = |site: &Site| {
        ["hub_lease_renewals_total", "hub_lease_renewal_failures_total"].map(|series| site.operator.metric(series))
    };
    let mut kubelet = Kubelet::start(&site);
    assert_eq!([kubelet.renew(), kubelet.renew()], [THE_KUBELET, THE_OPERATOR]);

    kubelet.duration = 50;
    assert_eq!(kubelet.renew(), THE_KUBELET, "only the time goes through the hub");
    site.edge.hub_link.set(State::Silent);
    assert_eq!(kubelet.renew(), THE_KUBELET, "the hub does not answer");
    assert_eq!(counts(&site), [1.0, 0.0]);
    site.edge.hub_link.set(State::Up);

    let Kubelet { path, clock, duration, .. } = kubelet;
    site.cluster.kubectl("-n kube-node-lease delete rolebinding moorline-edge-leases");
    let may_patch =
        "auth can-i patch leases -n kube-node-lease --as=system:serviceaccount:moorline-system:moorline-operator";
    wait::until("the right to go", || site.cluster.try_kubectl(may_patch).is_err());
    site.edge.restart();
    site.edge.process.wait_for_log("in sync with the hub");
    let mut kubelet = Kubelet { site: &site, path, latest: Vec::new(), clock, duration };
    kubelet.read();
    let [renewals, failures] = counts(&site);
    assert_eq!([(); 4].map(|()| kubelet.renew()), [THE_KUBELET; 4]);
    assert_eq!(counts(&site), [renewals, failures + 1.0], "a hub that has refused is not asked again at once");
    site.operator.process.wait_for_log("apply the Role moorline-edge-leases");
}

#[test]
fn a_renewal_through_the_hub_conflicts_with_another_write() {
    let site = Site::start();
    let mut kubelet = Kubelet::start(&site);
    kubelet.renew();
    site.cluster.patch(&kubelet.path, &json!({"spec": {"leaseDurationSeconds": 7}}));
    assert_eq!(kubelet.try_renew(), 409);
    assert_eq!(site.operator.metric("hub_lease_renewal_failures_total"), 1.0);
    kubelet.read();
    assert_eq!(kubelet.renew(), THE_KUBELET);
}
