//! A zone that is delegated to the built-in server, as a recursive resolver and Zonemaster see it.
//!
//! The lab has no way out, so it plays the whole internet, with a root server of its own. Zonemaster refuses private
//! and documentation addresses, which is why the addresses here look public.

use std::{fs, net::SocketAddr, path::Path};

use serde_json::json;
use support::{
    cluster::{API, Cluster},
    dns,
    process::Process,
    programs, wait,
};

use crate::lab::{self, output_of};

const ROOT: &str = "11.0.0.1";
const REPLICAS: [&str; 2] = ["12.0.0.1", "13.0.0.1"];
const RESOLVER: &str = "127.0.0.1";

fn named(folder: &Path, address: &str, config: &str) -> Process {
    let path = folder.join(format!("{address}.conf"));
    let options = format!(
        "directory {folder:?}; pid-file none; session-keyfile none; listen-on {{ {address}; }}; listen-on-v6 {{ none; }}; \
         dnssec-validation no; notify no; empty-zones-enable no;"
    );
    fs::write(&path, format!("options {{ {options} }}; controls {{ }}; {config}")).unwrap();
    Process::start("named", folder, programs::command("named").args(["-g", "-4", "-n1", "-c"]).arg(path))
}

fn resolve(name: &str, type_: &str) -> Vec<String> {
    let mut question = dns::question(name, type_);
    question.metadata.recursion_desired = true;
    dns::over_udp(SocketAddr::new(RESOLVER.parse().unwrap(), 53), &question)
        .map(|answer| answer.values())
        .unwrap_or_default()
}

fn publish_the_zone(cluster: &Cluster) {
    let object = |kind: &str, name: &str, spec| json!({"apiVersion": "moorline.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let builtin = json!({"nameservers": ["dns1.shops.test", "dns2.shops.test"]});
    let spec = json!({"zones": ["shops.test"], "namespaceSelector": {}, "builtin": builtin});
    cluster.create(&format!("{API}/dnsproviders"), &object("DnsProvider", "shops", spec));
    for (label, target) in
        [("dns1", REPLICAS[0]), ("dns2", REPLICAS[1]), ("a", "192.0.2.1"), ("b", "192.0.2.2"), ("c", "www.test")]
    {
        let spec = json!({"names": [format!("{label}.shops.test")], "ttl": 300, "source": {"targets": [target]}});
        cluster.create(&format!("{API}/namespaces/default/dnsbindings"), &object("DnsBinding", label, spec));
    }
    cluster.wait_for_condition(&format!("{API}/dnsproviders/shops"), "Ready", "True");
    cluster.settled_writes();
}

#[test]
fn a_delegated_zone_resolves_and_passes_zonemaster() {
    lab::run(|lab| {
        if !programs::needs(&["named", "zonemaster-cli"]) {
            return;
        }
        for address in [ROOT].iter().chain(&REPLICAS) {
            lab.run(&format!("ip address add {address}/32 dev lo"));
        }
        let cluster = lab.cluster();
        let folder = cluster.plane.folder();
        let _replicas = REPLICAS.map(|address| {
            let mut command = programs::moorline();
            command
                .args(["operator", "--controllers=dns", "--kubeconfig"])
                .arg(cluster.account_kubeconfig("moorline-operator"));
            command.args([format!("--dns-listen={address}:53"), format!("--metrics-listen={address}:9000")]);
            Process::start("operator", folder, &mut command)
        });
        publish_the_zone(&cluster);

        let hints = format!(". 3600 IN NS a.root.test.\na.root.test. 3600 IN A {ROOT}\n");
        let [first, second] = REPLICAS;
        let delegation = format!(
            "shops.test. NS dns1.shops.test.\nshops.test. NS dns2.shops.test.\ndns1.shops.test. A {first}\ndns2.shops.test. A {second}"
        );
        let root = format!(
            "$TTL 300\n. SOA a.root.test. admin.test. 1 3600 600 86400 300\n{hints}www.test. A 192.0.2.3\n{delegation}\n"
        );
        fs::write(folder.join("hints"), &hints).unwrap();
        fs::write(folder.join("root"), root).unwrap();
        let _root = named(folder, ROOT, r#"zone "." { type primary; file "root"; };"#);
        dns::wait_for(SocketAddr::new(ROOT.parse().unwrap(), 53), "www.test", "A", &["192.0.2.3"]);
        let _resolver = named(folder, RESOLVER, r#"zone "." { type hint; file "hints"; };"#);

        // After the NS query the resolver trusts the zone's own NS records, and no longer the parent's.
        wait::until_eq("the first name", || resolve("a.shops.test", "A"), ["192.0.2.1"]);
        assert_eq!(resolve("shops.test", "NS"), ["dns1.shops.test.", "dns2.shops.test."]);
        assert_eq!([resolve("b.shops.test", "A"), resolve("c.shops.test", "A")], [["192.0.2.2"], ["192.0.2.3"]]);

        let mut zonemaster = programs::command("zonemaster-cli");
        zonemaster.args(["--no-ipv6", "--no-progress", "--raw", "--level=INFO", "--hints"]).arg(folder.join("hints"));
        let report = output_of(zonemaster.arg("shops.test")).unwrap();
        println!("{report}");
        assert!(report.contains("ENOUGH_NS_CHILD"), "Zonemaster did not get as far as the zone");
        assert!(!report.contains("ERROR") && !report.contains("CRITICAL"));
    });
}
