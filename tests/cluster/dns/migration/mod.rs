//! A migration from external-dns changes no answer. Two instances of it, with different filters, feed two views of
//! one zone. `public.zone` and `inside.zone` are what external-dns 0.22 makes of `objects.yaml`.

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, items, text},
    operator::Operator,
    process::Process,
    programs,
    servers::nameserver::{Nameserver, SECRET},
    wait,
};

use super::{
    ONLY_DNS, balance, bind, create_all, edit, install_gateway_api, pointing, provide, ready, remove, run_plan,
    throughout, warned,
};

/// What external-dns publishes and Moorline does not, by choice: a link-local address, and a node that is not Ready.
const CHOICES: [&str; 2] = ["private.example.com. 300 A 10.1.0.4", "private.example.com. 300 AAAA fe80::2"];

struct View {
    name: &'static str,
    server: Nameserver,
    /// What external-dns is told, and the `sources` that say the same.
    flags: &'static str,
    sources: Value,
    zone: &'static str,
}

fn views() -> [View; 2] {
    let public = View {
        name: "public",
        server: Nameserver::bind(true, ""),
        flags: "--source=service --source=ingress --source=gateway-httproute --source=gateway-grpcroute \
                --source=gateway-tlsroute --source=crd --ingress-class=public --label-filter=public=yes",
        sources: json!({
            "kinds": ["Service", "Ingress", "HTTPRoute", "GRPCRoute", "TLSRoute", "DNSEndpoint"],
            "ingressClasses": ["public"],
            "selector": {"matchLabels": {"public": "yes"}},
        }),
        zone: include_str!("public.zone"),
    };
    let inside = View {
        name: "inside",
        server: Nameserver::bind(true, ""),
        flags: "--source=service --source=ingress --ingress-class=internal --annotation-filter=view=inside \
                --publish-internal-services",
        sources: json!({
            "ingressClasses": ["internal"],
            "annotationSelector": {"matchLabels": {"view": "inside"}},
            "publishInternalServices": true,
        }),
        zone: include_str!("inside.zone"),
    };
    [public, inside]
}

impl View {
    /// Every record but the markers and the server's own.
    fn answers(&self) -> BTreeSet<String> {
        let is_answer = |line: &&String| !line.contains("\tTXT\t") && !line.contains("ns.example.com.");
        self.server
            .records()
            .iter()
            .filter(is_answer)
            .map(|line| line.replace("\tIN\t", " ").replace('\t', " "))
            .collect()
    }

    fn expected_of_moorline(&self) -> BTreeSet<String> {
        self.zone.lines().filter(|line| !CHOICES.contains(line)).map(String::from).collect()
    }

    fn provide(&self, cluster: &Cluster, extra: &Value) -> String {
        let mut spec = self.server.spec(cluster);
        spec["sources"] = self.sources.clone();
        json_patch::merge(&mut spec, extra);
        provide(cluster, self.name, spec)
    }
}

fn cluster_with_objects() -> Cluster {
    let cluster = Cluster::start();
    install_gateway_api(&cluster);
    cluster.install_crd("DNSEndpoint.externaldns.k8s.io/v1alpha1");
    ["default", "shop"].iter().for_each(|namespace| cluster.add_namespace(namespace));
    let report = |accepted| {
        format!(
            "controllerName: example.com/envoy, conditions: [{{type: Accepted, status: '{accepted}', reason: Checked, \
             message: '', lastTransitionTime: '2026-01-01T00:00:00Z'}}]"
        )
    };
    let yaml = include_str!("objects.yaml").replace("ED/", "external-dns.kubernetes.io/");
    create_all(&cluster, &yaml.replace("ACCEPTED", &report("True")).replace("REFUSED", &report("False")));
    cluster
}

/// Waits until every binding is Ready, but for the Service whose load balancer has no address.
fn wait_for_bindings(cluster: &Cluster) {
    wait::until_ok("the bindings", || {
        let mut bindings = cluster.list(&format!("{API}/dnsbindings"));
        bindings.retain(|binding| {
            binding["status"]["conditions"][0]["status"] != "True"
                && !text(&binding["metadata"]["name"]).contains("lb-pending")
        });
        bindings.pop().map_or(Ok(()), Err)
    });
}

#[test]
fn moorline_fills_the_zones_as_external_dns_does() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, views) = (&cluster_with_objects(), views());
    let _operator = Operator::start(cluster, &[ONLY_DNS, "--dns-annotations=external-dns"]);
    for view in &views {
        view.provide(cluster, &json!({}));
    }
    for view in &views {
        wait::until_eq(view.name, || view.answers(), view.expected_of_moorline());
    }
    wait_for_bindings(cluster);
    warned(cluster, "lb-target", "does not apply the annotation external-dns.kubernetes.io/aws-weight");
    warned(cluster, "cluster-ip", "publishInternalServices");

    // A member's name follows its address.
    let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/db-1";
    cluster.patch(slice, &json!({"endpoints": [{"addresses": ["10.2.0.99"], "hostname": "db-0"}]}));
    wait::until_eq("db-0", || views[1].server.values("db-0.db.example.com", "A"), ["10.2.0.99"]);
    wait::until_eq("db-1", || views[1].server.values("db-1.db.example.com", "A"), [""; 0]);
    let settled = cluster.settled_writes();
    cluster.kubectl("annotate --all --all-namespaces services,ingresses,httproutes,gateways,dnsendpoints poke=1");
    assert_eq!(cluster.settled_writes(), settled);

    // A view that cannot be updated does not keep a name in the other.
    edit(cluster, &format!("{API}/dnsproviders/inside"), json!({"dryRun": true}));
    balance(cluster, "/api/v1/namespaces/default/services/lb", json!({"ip": "203.0.113.99"}));
    wait::until_eq("lb", || views[0].server.values("lb.example.com", "A"), ["203.0.113.99"]);
    cluster.kubectl("label service lb public-");
    wait::until_eq("lb", || views[0].server.values("lb.example.com", "A"), [""; 0]);
}

#[test]
fn filters_can_be_added_and_the_records_handed_back_with_no_gap() {
    if !programs::needs(&["named"]) {
        return;
    }
    let marker = |name| format!("{name} TXT \"heritage=external-dns,external-dns/owner=old\"");
    let zone = ["lost A 203.0.113.9", &marker("a-lost"), "www A 203.0.113.10", &marker("a-www")].join("\n");
    let (cluster, server) = (&Cluster::start(), Nameserver::bind(true, &zone));
    let _operator = Operator::start(cluster, &[ONLY_DNS, "--dns-annotations=external-dns"]);
    create_all(
        cluster,
        "- {kind: Ingress, metadata: {name: a-public}, status: {loadBalancer: {ingress: [{ip: 203.0.113.10}]}},
            spec: {ingressClassName: public, rules: [{host: www.example.com}]}}",
    );
    let mut spec = server.spec(cluster);
    spec["adopt"] = json!({"owners": ["old"]});
    let provider = provide(cluster, "public", spec);
    wait::until_eq("the old marker", || server.values("a-www.example.com", "TXT"), [""; 0]);
    // The binding was Ready before its zone had a provider too. Only its status keeps the name when `sources` is added.
    let held = || cluster.kubectl("get dnsbindings -o jsonpath={..heldNames}");
    wait::until_eq("the held names", held, r#"["public/www.example.com"]"#);
    let (_, plan) = run_plan(cluster, &[]);
    assert!(plan.contains("unwanted lost.example.com") && !plan.contains("unwanted www"), "{plan}");

    let www = || server.values("www.example.com", "A") == ["203.0.113.10"];
    throughout("www had only its public address", www, || {
        create_all(
            cluster,
            "- {kind: Ingress, metadata: {name: internal}, status: {loadBalancer: {ingress: [{ip: 10.0.0.10}]}},
                spec: {ingressClassName: internal, rules: [{host: www.example.com}, {host: admin.example.com}]}}",
        );
        wait::until_eq("admin", || server.values("admin.example.com", "A"), ["10.0.0.10"]);
        edit(cluster, &provider, json!({"sources": {"ingressClasses": ["public"]}}));
        wait::until_eq("admin", || server.values("admin.example.com", "A"), [""; 0]);
        wait::until_eq("the bindings", || cluster.list(&format!("{API}/dnsbindings")).len(), 1);
        ready(cluster, &bind(cluster, "apex", pointing(&["example.com"], &["203.0.113.10"])), "True");
        edit(cluster, &provider, json!({"deletionPolicy": "HandBack"}));
        remove(cluster, &provider);
    });
    let mut markers = server.records();
    markers.retain(|line| line.contains("\tTXT\t"));
    let handed_back = |name| format!("{name}example.com.\t300\tIN\tTXT\theritage=external-dns,external-dns/owner=old");
    assert_eq!(markers, ["a-lost.", "a-www.", ""].map(handed_back));
}

#[test]
fn a_provider_that_is_made_again_gets_its_names_back() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (&Cluster::start(), Nameserver::bind(true, ""));
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let mut spec = server.spec(cluster);
    spec["deletionPolicy"] = "Retain".into();
    let public = provide(cluster, "public", spec.clone());
    let path = bind(cluster, "www", pointing(&["www.example.com"], &["203.0.113.10"]));
    let is_at = |provider: &str| {
        wait::until_eq("the provider", || cluster.get(&path)["status"]["records"][0]["provider"].clone(), provider);
    };
    is_at("public");
    let inside = provide(cluster, "inside", json!({"zones": ["example.com"], "builtin": {}}));
    ready(cluster, &inside, "True");
    throughout(
        "the name stayed in BIND",
        || server.values("www.example.com", "A").len() == 1,
        || {
            remove(cluster, &public);
            is_at("inside");
            provide(cluster, "public", spec);
            is_at("public");
        },
    );
    edit(cluster, &inside, json!({"priority": 1}));
    is_at("inside");
    wait::until_eq("the name in BIND", || server.values("www.example.com", "A"), [""; 0]);
}

pub struct ExternalDns;

impl ExternalDns {
    fn command(server: &Nameserver) -> Command {
        let mut command = Command::new(std::env::var_os("EXTERNAL_DNS").expect("EXTERNAL_DNS must name the binary"));
        let flags = format!(
            "--provider=rfc2136 --rfc2136-host=127.0.0.1 --rfc2136-port={} --rfc2136-zone=example.com --rfc2136-axfr \
             --rfc2136-tsig-keyname=admin --rfc2136-tsig-secret={SECRET} --rfc2136-tsig-secret-alg=hmac-sha256 \
             --domain-filter=example.com --policy=sync --txt-owner-id=old --metrics-address=127.0.0.1:0",
            server.address.port()
        );
        command.args(flags.split_whitespace());
        command
    }

    pub fn webhook_server(cluster: &Cluster, server: &Nameserver) -> Process {
        Process::start(
            "external-dns",
            cluster.plane.folder(),
            Self::command(server).args(["--webhook-server", "--source=empty"]),
        )
    }

    fn sync_once(cluster: &Cluster, view: &View) {
        let mut command = Self::command(&view.server);
        command.args(view.flags.split_whitespace()).args(["--once", "--kubeconfig"]).arg(&cluster.admin_kubeconfig);
        let mut process = Process::start("external-dns", cluster.plane.folder(), &mut command);
        assert!(process.exit_status().success());
    }

    /// This provider of external-dns writes 0 where no TTL is asked for. Moorline, like most of them, writes 300.
    fn answers(view: &View) -> BTreeSet<String> {
        view.answers().iter().map(|line| line.replace(". 0 ", ". 300 ")).collect()
    }
}

#[test]
#[ignore = "needs external-dns, which EXTERNAL_DNS must name"]
fn real_external_dns_hands_over_and_takes_back() {
    let (cluster, views) = (&cluster_with_objects(), views());
    let mut corrections = String::new();
    for view in &views {
        ExternalDns::sync_once(cluster, view);
        let zone: String = ExternalDns::answers(view).iter().map(|line| format!("{line}\n")).collect();
        if zone != view.zone {
            corrections += &format!("{}.zone should be:\n{zone}\n", view.name);
        }
    }
    assert!(corrections.is_empty(), "{corrections}");

    let _operator = Operator::start(cluster, &[ONLY_DNS, "--dns-annotations=external-dns"]);
    let adopting = json!({"adopt": {"owners": ["old"]}, "deletionPolicy": "HandBack", "dryRun": true});
    let providers = views.each_ref().map(|view| view.provide(cluster, &adopting));
    cluster.settled_writes();
    let plan: Value = serde_json::from_str(&run_plan(cluster, &["-o", "json"]).1).unwrap();
    for provider in items(&plan["providers"]) {
        assert!(items(&provider["changes"]).all(|change| change["action"] == "adopt"), "{provider}");
        assert_eq!((&provider["problems"], &provider["unwanted"]), (&json!([]), &json!([])));
    }
    for (view, provider) in views.iter().zip(&providers) {
        let expected = view.expected_of_moorline();
        throughout(
            "every answer was there",
            || ExternalDns::answers(view).is_superset(&expected),
            || {
                edit(cluster, provider, json!({"dryRun": false}));
                wait::until_eq(view.name, || view.answers(), expected.clone());
                wait::until("the old markers to go", || !view.server.records().concat().contains("external-dns"));
                remove(cluster, provider);
            },
        );
    }

    balance(cluster, "/api/v1/namespaces/default/services/lb", json!({"ip": "203.0.113.99"}));
    cluster.kubectl("delete services,ingresses,httproutes,grpcroutes,tlsroutes,dnsendpoints -A -l public --field-selector=metadata.name!=lb --wait=false");
    for view in &views {
        ExternalDns::sync_once(cluster, view);
        let left = [
            "lb-internal.example.com. 120 A 10.96.0.200",
            "lb.example.com. 120 A 203.0.113.99",
            "lb2.example.com. 120 A 203.0.113.99",
        ];
        assert_eq!(view.answers(), left.map(String::from).into());
    }
}
