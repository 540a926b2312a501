//! A shop of two nodes behind one router: an app on `a`, and its database on `b`.

use std::{collections::BTreeSet, fs, net::Ipv4Addr, time::Instant};

use serde_json::json;
use support::{
    cluster::{API, Cluster, condition, text},
    control_plane::Options,
    operator, wait,
};

use super::{EDGE_LABEL, add_pod, can_run, join, moorline, start_agent, start_cloud};
use crate::{
    lab::{self, Nat, Router},
    worker::{BUSYBOX, Image, Worker, kubeadm, wait_for_pod},
};

const SITE_LABEL: &str = "node-restriction.kubernetes.io/site";
const KUBECTL: &str = "example.com/kubectl:test";
const SERVICE: &str = "db.default.svc.cluster.local:8080";
const HEADLESS: &str = "db-0.members.default.svc.cluster.local:8080";
const BOOTSTRAP_TOKEN: &str = "abcdef.0123456789abcdef";
/// The database starts only while this file is on its node.
const GATE: &str = "/var/lib/db/gate";

struct Shop<'a> {
    cluster: &'a Cluster,
    router: Router,
    a: Worker,
    b: Worker,
}

#[test]
fn a_shop_survives_offline_with_vxlan() {
    survive("vxlan");
}

#[test]
#[ignore = "it takes minutes, and a site's link does not use the pod network"]
fn a_shop_survives_offline_with_wireguard() {
    survive("wireguard");
}

#[test]
#[ignore = "it takes minutes, and a site's link does not use the pod network"]
fn a_shop_survives_offline_with_host_gw() {
    survive("host-gw");
}

fn survive(backend: &str) {
    lab::run(|lab| {
        if !can_run() {
            return;
        }
        let cluster =
            Cluster::bare(&Options { api_server_flags: vec!["--enable-bootstrap-token-auth".into()], ..lab.options() });
        let _cloud = start_cloud(&cluster, &["--controllers=subnet,edge", &format!("--backend={backend}")]);
        let router = Router::new(lab, "router", Nat::Cone);
        let [a, b] = ["a", "b"].map(|name| join(&cluster, &router.host(name)));
        let mut shop = Shop { cluster: &cluster, router, a, b };
        shop.set_up();
        shop.start_workloads();
        shop.cut_off_the_database_alone();
        shop.reboot_the_database_onto_another_address();
        shop.lose_the_database_and_reboot_both();
        shop.reconnect();
    });
}

fn metric(node: &Worker, series: &str) -> f64 {
    node.machine.enter(|| operator::metric("127.0.0.1:10482".parse().unwrap(), series))
}

impl Shop<'_> {
    fn set_up(&self) {
        let cluster = self.cluster;
        cluster.apply(
            "apiVersion: moorline.dev/v1alpha1\nkind: SubnetPool\nmetadata: {name: all}\nspec: {cidrs: [10.80.0.0/16]}",
        );
        let spec = json!({"site": {"topologyKey": SITE_LABEL}, "inClusterAPI": true});
        cluster.patch(&format!("{API}/edgesyncs/shops"), &json!({"spec": spec}));
        kubeadm::install_add_ons(cluster, &[&self.a, &self.b]);
        let kubectl = Image::new(KUBECTL);
        // kubectl needs the dynamic loader but no library, so `ldd` finds the loader only for the other program.
        kubectl.add_program("kubectl").add_program("true");
        self.a.import(&kubectl.finish(&["sleep", "1000000"]));
        for node in [&self.a, &self.b] {
            start_agent(cluster, node);
            node.write("/etc/default/moorline-edge", "MOORLINE_EDGE_FLAGS=--metrics-listen=127.0.0.1:10482\n");
            cluster.kubectl(&format!("label node {} {EDGE_LABEL}= {SITE_LABEL}=shop", node.name));
            moorline(node, "edge enable").unwrap();
        }
    }

    fn start_workloads(&self) {
        let cluster = self.cluster;
        let serve = |name| format!("mkdir /www; echo {name} >/www/who; httpd -f -p 8080 -h /www");
        self.b.write(GATE, "");
        let gate = json!([{"name": "gate", "hostPath": {"path": GATE, "type": "File"}}]);
        let mount = json!([{"name": "gate", "mountPath": "/gate"}]);
        let main =
            json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", serve("db")], "volumeMounts": mount});
        add_pod(
            cluster,
            "db",
            "b",
            "",
            &json!({"hostname": "db-0", "subdomain": "members", "volumes": gate, "containers": [main]}),
        );
        add_pod(cluster, "decoy", "b", &serve("decoy"), &json!({}));
        cluster.kubectl("expose pod db --name=db --port=8080");
        cluster.kubectl("expose pod db --name=members --port=8080 --cluster-ip=None");
        let calls = format!(
            "while sleep 0.2; do for name in {SERVICE} {HEADLESS}; do timeout 10 wget -q -O - http://$name/who || echo FAILED; done; done"
        );
        add_pod(cluster, "app", "a", &calls, &json!({}));
        add_pod(cluster, "client", "a", "", &json!({"containers": [{"name": "main", "image": KUBECTL}]}));
        add_pod(
            cluster,
            "always",
            "a",
            "",
            &json!({"containers": [{"name": "main", "image": BUSYBOX, "imagePullPolicy": "Always"}]}),
        );
        cluster.kubectl("create role services --verb=list --resource=services");
        cluster.kubectl("create rolebinding services --role=services --serviceaccount=default:default");
        ["db", "decoy", "app", "client"].iter().for_each(|name| _ = wait_for_pod(cluster, "default", name));
        self.wait_for_database();
        self.assert_the_client_reads();
        wait::until_eq("the neighbours", || metric(&self.a, "edge_site_neighbours"), 1.0);
        [&self.a, &self.b].iter().for_each(|node| wait::until("the rotation", || kubeadm::has_new_certificate(node)));
        assert_eq!(self.a.containers("always"), [""; 0], "online, the kubelet insists on the registry");
    }

    fn call(&self, name: &str) -> Result<String, String> {
        self.a.exec("app", &format!("timeout 2 wget -q -O - http://{name}/who"))
    }

    #[track_caller]
    fn wait_for_database(&self) {
        wait::until_eq(
            "the answers",
            || [SERVICE, HEADLESS].map(|name| self.call(name)),
            [(); 2].map(|()| Ok("db\n".to_owned())),
        );
    }

    #[track_caller]
    fn assert_the_client_reads(&self) {
        let listed = || self.a.exec("client", "kubectl get services -o name");
        wait::until_eq("the Services", listed, Ok("service/db\nservice/kubernetes\nservice/members\n".to_owned()));
        assert!(self.a.exec("client", "kubectl get secrets").unwrap_err().contains("Forbidden"));
    }

    fn count(&self, answer: &str) -> usize {
        self.a.logs("app").lines().filter(|line| line.ends_with(&format!(" F {answer}"))).count()
    }

    /// Runs `event`, and then waits for more calls, none of which may fail.
    #[track_caller]
    fn assert_no_call_fails(&self, event: impl FnOnce()) {
        let wait_for_calls = |more| {
            let served = self.count("db");
            wait::until("more calls", || self.count("db") > served + more);
        };
        wait_for_calls(4);
        let failures = || -> BTreeSet<String> {
            self.a.logs("app").lines().filter(|line| !line.ends_with(" F db")).map(String::from).collect()
        };
        let earlier = failures();
        event();
        wait_for_calls(40);
        assert_eq!(&failures() - &earlier, BTreeSet::new());
    }

    #[track_caller]
    fn wait_for_clouds_endpoint(&self, ready: bool) -> String {
        wait::until_ok("the cloud's endpoint", || {
            let slices = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=db";
            let endpoint = self.cluster.list(slices).remove(0)["endpoints"][0].take();
            if endpoint["conditions"]["ready"] == ready {
                Ok(text(&endpoint["addresses"][0]).into())
            } else {
                Err(endpoint)
            }
        })
    }

    fn cut_off_the_database_alone(&self) {
        self.assert_no_call_fails(|| {
            self.router.block(&format!("ip saddr {} oifname eth0", self.b.machine.ipv4));
            self.wait_for_clouds_endpoint(false);
        });
        self.assert_no_call_fails(|| {
            self.router.machine.drop_uplink();
            self.router.unblock_all();
            wait::until_eq("a pod with a forced pull", || self.a.containers("always").len(), 1);
        });
        [&self.a, &self.b].iter().for_each(|node| kubeadm::expire_certificate(self.cluster, node));
    }

    fn address_of(&self, pod: &str) -> Ipv4Addr {
        wait::until_ok("the pod", || self.b.exec(pod, "hostname -i")).trim().parse().unwrap()
    }

    fn reboot_the_database_onto_another_address(&mut self) {
        let old = self.address_of("db");
        self.b.power_off();
        // The allocator has lost its records, and hands out the database's old address first.
        fs::remove_file(self.b.path(GATE)).unwrap();
        let records = fs::read_dir(self.b.path("/var/lib/cni/networks")).unwrap().next().unwrap().unwrap().path();
        fs::remove_dir_all(&records).and_then(|()| fs::create_dir(&records)).unwrap();
        fs::write(records.join("last_reserved_ip.0"), Ipv4Addr::from_bits(old.to_bits() - 1).to_string()).unwrap();
        self.b.power_on();
        assert_eq!(self.address_of("decoy"), old);
        wait::until_eq("the decoy", || self.call(&format!("{old}:8080")), Ok("decoy\n".to_owned()));
        wait::until("both names to fail", || self.call(SERVICE).is_err() && self.call(HEADLESS).is_err());

        self.b.write(GATE, "");
        self.time_from_ready("after a reboot of b");
        assert_ne!(self.address_of("db"), old);
        self.assert_the_decoy_got_no_new_call();
    }

    /// The one call that was under way when its node went down repeats its SYN, and so may find the new pod.
    #[track_caller]
    fn assert_the_decoy_got_no_new_call(&self) {
        assert!(self.count("decoy") <= 1);
    }

    fn time_from_ready(&self, occasion: &str) {
        for (node, pod) in [(&self.b, "db"), (&self.a, "app")] {
            wait::until_eq("the containers", || node.containers(pod).len(), 1);
        }
        let running = Instant::now();
        self.wait_for_database();
        println!("Both names led to the database {:?} after it and the app ran, {occasion}.", running.elapsed());
    }

    fn lose_the_database_and_reboot_both(&mut self) {
        let kubectl = "kubectl --kubeconfig=/var/lib/moorline/edge/reader.kubeconfig --cache-dir=/run/kubectl";
        let ready =
            format!("{kubectl} get endpointslices -l kubernetes.io/service-name=db -o jsonpath={{..conditions.ready}}");
        let died = Instant::now();
        self.b.power_off();
        wait::until_eq("the endpoint's readiness", || self.a.run(&ready), "false");
        println!("A dead neighbour left the endpoints after {:?}.", died.elapsed());

        self.a.power_off();
        self.a.power_on();
        self.assert_the_client_reads();
        assert_eq!(self.a.run(&ready), "false");
        self.b.power_on();
        self.time_from_ready("after a reboot of both");
        wait::until_eq("a pod with a forced pull", || self.a.containers("always").len(), 1);
        let report = moorline(&self.a, "edge check").unwrap();
        assert!(report.contains("The certificate has expired. Pods start"), "{report}");
    }

    fn reconnect(&self) {
        let cluster = self.cluster;
        let (id, secret) = BOOTSTRAP_TOKEN.split_once('.').unwrap();
        cluster.kubectl(&format!(
            "create secret generic bootstrap-token-{id} -n kube-system --type=bootstrap.kubernetes.io/token \
             --from-literal=token-id={id} --from-literal=token-secret={secret} \
             --from-literal=usage-bootstrap-authentication=true"
        ));
        for role in ["system:node-bootstrapper", "system:certificates.k8s.io:certificatesigningrequests:nodeclient"] {
            cluster.kubectl(&format!(
                "create clusterrolebinding {role} --clusterrole={role} --group=system:bootstrappers"
            ));
        }
        let condition_of =
            |node: &Worker, type_| condition(&cluster.get(&format!("/api/v1/nodes/{}", node.name)), type_).clone();
        self.assert_no_call_fails(|| {
            self.router.machine.restore_uplink();
            wait::until("the remedy", || {
                text(&condition_of(&self.a, "MoorlineEdgeSynced")["message"]).contains("moorline edge renew")
            });
            assert!(
                moorline(&self.a, "edge renew --token=aaaaaa.aaaaaaaaaaaaaaaa")
                    .unwrap_err()
                    .contains("kubeadm token create")
            );
            // The app's node is back first, and so is told that the database is not ready.
            for node in [&self.a, &self.b] {
                moorline(node, &format!("edge renew --token={BOOTSTRAP_TOKEN}")).unwrap();
                for type_ in ["MoorlineEdgeSynced", "Ready"] {
                    wait::until_eq(type_, || condition_of(node, type_)["status"].clone(), "True");
                }
            }
            let address = self.address_of("db").to_string();
            wait::until_eq("the cloud's endpoint", || self.wait_for_clouds_endpoint(true), address);
            wait::until_eq("the overrides", || metric(&self.b, "edge_held_pods"), 0.0);
        });
        self.assert_the_decoy_got_no_new_call();
        assert!(
            self.a.exec("client", "kubectl auth whoami").unwrap().contains("system:serviceaccount:default:default")
        );
    }
}
