use std::{fs, io::Write};

use serde_json::json;

use crate::{
    lab,
    support::{
        cluster::Cluster,
        edge::Edge,
        link::State,
        operator::{Operator, metric},
        wait,
    },
};

#[test]
fn a_full_disk_leaves_the_old_state_whole_and_says_so() {
    lab::run(|lab| {
        let cluster = Cluster::start();
        let operator = Operator::start(&cluster, &["--controllers=edge"]);
        cluster.add_namespace("default");
        cluster.add_node("shop", "192.0.2.17", &json!({"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}));
        cluster.kubectl("apply -f examples/edge-sync.yaml");
        let add_pod = |name: &str| {
            cluster.kubectl(&format!("create secret generic {name} --from-literal=key=value"));
            let containers = json!([{"name": "main", "image": "example.com/app"}]);
            let spec = json!({"nodeName": "shop", "containers": containers, "imagePullSecrets": [{"name": name}]});
            cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": name}, "spec": spec}));
        };
        add_pod("old");
        let mut edge = Edge::start(&cluster, &operator, "shop");
        edge.process.kill();
        lab.run(&format!("mount -t tmpfs -o size=8m tmpfs {}", edge.state_dir.display()));
        edge.restart();
        edge.wait_for_copy();

        let filler = edge.state_dir.join("filler");
        let fill = || {
            let mut file = fs::File::options().create(true).append(true).open(&filler).unwrap();
            assert!(file.write_all(&vec![1; 9 << 20]).is_err());
        };
        fill();
        add_pod("new");
        cluster.wait_for_condition("/apis/moorline.dev/v1alpha1/edgesyncs/shops", "InSync", "False/StoreFailed");
        edge.kubectl(r#"patch pod old --subresource=status -p {"status":{"podIP":"10.80.1.5"}}"#);
        assert_eq!(metric(edge.metrics, "edge_held_pods"), 1.0, "its endpoints must follow the kubelet meanwhile");
        edge.set_uplink(State::Cut);
        for _before_and_after_a_restart in 0..2 {
            // Tops it up with whatever the failed writes have freed.
            fill();
            assert_eq!(edge.kubectl("get pods,secrets -o name"), "pod/old\nsecret/old\n");
            edge.restart();
        }

        fs::remove_file(&filler).unwrap();
        edge.set_uplink(State::Up);
        let both = "pod/new\npod/old\nsecret/new\nsecret/old\n";
        wait::until_eq("the copy", || edge.kubectl("get pods,secrets -o name"), both);
        edge.set_uplink(State::Cut);
        edge.restart();
        assert_eq!(edge.kubectl("get pods,secrets -o name"), both);
    });
}
