//! One Consul agent, with ACLs that deny by default and an HTTPS port that asks for a client certificate.

use std::{fs, net::SocketAddr, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{http, put_secret};
use crate::{authority::Authority, cluster::Cluster, ports, process::Process, programs, wait};

const ROOT_TOKEN: &str = "00000000-0000-0000-0000-000000000001";
/// The name of the agent's own node.
pub const AGENT: &str = "shop-1";

pub struct Consul {
    pub dns: SocketAddr,
    pub http: SocketAddr,
    pub https: SocketAddr,
    authority: Authority,
    pub process: Process,
    command: Command,
    folder: TempDir,
}

/// As the administrator.
pub fn try_call(server: SocketAddr, line: &str, body: &Value) -> Result<Value, String> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let answer = http(server, line, &format!("X-Consul-Token: {ROOT_TOKEN}"), &body)?;
    Ok(serde_json::from_str(&answer).unwrap_or_default())
}

impl Consul {
    pub fn start() -> Self {
        let [dns, http, https, server, serf] = [(); 5].map(|()| ports::reserve());
        let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::new("consul"));
        let file = |name: &str, text: &str| {
            fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name)
        };
        let identity = authority.server(&["127.0.0.1", "server.dc1.consul"]);
        let config = json!({
            "node_name": AGENT,
            "bind_addr": "127.0.0.1",
            "server": true,
            "bootstrap": true,
            "data_dir": folder.path().join("data"),
            "performance": {"raft_multiplier": 1},
            "log_level": "warn",
            "disable_update_check": true,
            "connect": {"enabled": false},
            "ports": {
                "dns": dns.port(), "http": http.port(), "https": https.port(), "server": server.port(),
                "serf_lan": serf.port(), "serf_wan": -1, "grpc": -1,
            },
            "ca_file": file("ca.pem", &authority.pem()),
            "cert_file": file("cert.pem", &identity.certificate),
            "key_file": file("key.pem", &identity.key),
            "verify_incoming_https": true,
            "acl": {"enabled": true, "default_policy": "deny", "tokens": {"master": ROOT_TOKEN, "agent": ROOT_TOKEN}},
        });
        let mut command = programs::command("consul");
        command.args(["agent", "-config-file"]).arg(file("config.json", &config.to_string()));
        let process = Process::start("consul", folder.path(), &mut command);
        let consul = Self { dns, http, https, authority, process, command, folder };
        // DNS queries carry no token, and neither does anti-entropy when it removes a service.
        let readable = r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }
                          service "bait" { policy = "write" }"#;
        let reader = json!({"Token": consul.token("read", readable)});
        consul.call("PUT /v1/agent/token/default", &reader);
        consul
    }

    /// Brings it back with its catalog after `process.kill()`. Does not wait.
    pub fn start_again(&mut self) {
        self.process = Process::start("consul", self.folder.path(), &mut self.command);
    }

    pub fn call(&self, line: &str, body: &Value) -> Value {
        wait::until_ok(line, || try_call(self.http, line, body))
    }

    pub fn token(&self, policy: &str, rules: &str) -> String {
        self.call("PUT /v1/acl/policy", &json!({"Name": policy, "Rules": rules}));
        self.call("PUT /v1/acl/token", &json!({"Policies": [{"Name": policy}]}))["SecretID"].as_str().unwrap().into()
    }

    /// A DnsProvider's spec. It also makes the Secrets, with a token that may not write the service `vault`.
    pub fn spec(&self, cluster: &Cluster) -> Value {
        let rules = r#"node_prefix "moorline-" { policy = "write" } node_prefix "" { policy = "read" }
                       service_prefix "" { policy = "write" } service "vault" { policy = "read" }"#;
        put_secret(cluster, "consul", &[("token", &format!("{}\n", self.token("moorline", rules)))]);
        let client = self.authority.client("moorline", "moorline");
        let tls = [("ca.crt", &*self.authority.pem()), ("tls.crt", &client.certificate), ("tls.key", &client.key)];
        put_secret(cluster, "consul-tls", &tls);
        json!({"zones": ["service.consul"], "consul": {
            "address": self.https,
            "tokenSecretRef": {"name": "consul", "key": "token"},
            "tlsSecretRef": {"name": "consul-tls"},
        }})
    }

    pub fn nodes(&self) -> Vec<String> {
        let nodes = self.call("GET /v1/catalog/nodes", &Value::Null);
        nodes.as_array().unwrap().iter().map(|node| node["Node"].as_str().unwrap().into()).collect()
    }

    /// Those on Moorline's node, in the order of their IDs.
    pub fn instances(&self) -> Vec<Value> {
        let node = self.nodes().into_iter().find(|node| node != AGENT).unwrap_or("none".into());
        let found = self.call(&format!("GET /v1/catalog/node/{node}"), &Value::Null);
        found["Services"].as_object().into_iter().flatten().map(|(_, instance)| instance.clone()).collect()
    }
}
