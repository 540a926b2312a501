//! BIND, Knot or PowerDNS, as the primary of example.com.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD};
use hickory_proto::{
    op::{OpCode, ResponseCode},
    rr::{
        DNSClass, Name, RData, Record, TSigner,
        rdata::{CNAME, NS, TXT, tsig::TsigAlgorithm},
    },
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::put_secret;
use crate::{cluster::Cluster, dns, ports, process::Process, programs, wait};

/// Of both keys: `moorline`, and `admin`, which stands for everyone else who writes to the zone.
pub const SECRET: &str = "b25seSBmb3IgdGVzdHMsIG9uIGxvb3BiYWNrIG9ubHk=";

/// BIND and Knot have this zone too, with only its SOA, NS and name server's address. Knot allows no key there.
pub const SECOND_ZONE: &str = "second.example";
/// BIND has this zone too, with the same records. Its parent does not delegate it.
pub const CHILD_ZONE: &str = "child.second.example";

pub struct Nameserver {
    pub address: SocketAddr,
    pub process: Process,
    command: Command,
    folder: TempDir,
}

impl Nameserver {
    /// `records` are lines of a zone file. The key `moorline` may not change denied.example.com.
    pub fn bind(transfers: bool, records: &str) -> Self {
        Self::bind_transferring(|_| transfers, records)
    }

    /// Like [`Self::bind`], but `transfers` decides for each zone whether it may be transferred.
    pub fn bind_transferring(transfers: impl Fn(&str) -> bool, records: &str) -> Self {
        let policy = "deny moorline name denied.example.com. ANY; grant moorline zonesub ANY; grant admin zonesub ANY;";
        let zones = [("example.com", "zone"), (SECOND_ZONE, "second-zone"), (CHILD_ZONE, "child-zone")].map(|(zone, file)| {
            let transfer = if transfers(zone) { "any" } else { "none" };
            format!(
                r#"zone "{zone}" {{ type primary; file "{file}"; update-policy {{ {policy} }}; allow-transfer {{ {transfer}; }}; }};"#
            )
        });
        Self::named(ports::reserve(), &zones.concat(), records).loaded()
    }

    /// Returns once it answers at all, since its first transfer may never succeed.
    pub fn bind_secondary(address: SocketAddr, primary: SocketAddr) -> Self {
        let primaries = format!("primaries {{ {} port {}; }}; min-refresh-time 3600;", primary.ip(), primary.port());
        Self::named(address, &format!(r#"zone "example.com" {{ type secondary; {primaries} }};"#), "")
    }

    fn named(address: SocketAddr, zone: &str, records: &str) -> Self {
        let config = |folder: &Path| {
            let key = |name| format!(r#"key {name} {{ algorithm hmac-sha256; secret "{SECRET}"; }};"#);
            format!(
                r#"options {{ directory {folder:?}; pid-file none; session-keyfile none; listen-on port {} {{ 127.0.0.1; }};
                   listen-on-v6 {{ none; }}; recursion no; dnssec-validation no; notify no; }};
                   controls {{ }}; {} {} {zone}"#,
                address.port(),
                key("moorline"),
                key("admin"),
            )
        };
        Self::start("named", &["-g", "-n1", "-c", "config"], address, config, records)
    }

    pub fn knot() -> Self {
        Self::knot_with("", 1)
    }

    pub fn knot_with(records: &str, udp_workers: usize) -> Self {
        let address = ports::reserve();
        let config = |folder: &Path| {
            let key = |name| format!("  - id: {name}\n    algorithm: hmac-sha256\n    secret: {SECRET}\n");
            format!(
                "server:\n  rundir: {folder:?}\n  listen: 127.0.0.1@{}\n  udp-workers: {udp_workers}\n  tcp-workers: 2\n\
                 database:\n  storage: {folder:?}\nkey:\n{}{}\
                 acl:\n  - id: keys\n    key: [moorline, admin]\n    action: [update, transfer]\n\
                 \x20 - id: readers\n    address: 127.0.0.1\n    action: transfer\n\
                 zone:\n  - domain: example.com\n    storage: {folder:?}\n    file: zone\n    acl: [keys, readers]\n\
                 \x20 - domain: {SECOND_ZONE}\n    storage: {folder:?}\n    file: second-zone\n",
                address.port(),
                key("moorline"),
                key("admin"),
            )
        };
        Self::start("knotd", &["-c", "config"], address, config, records).loaded()
    }

    /// With its SQLite back end. It listens on IPv4 only, and does not ask its makers for security notices.
    pub fn power_dns() -> Self {
        let address = ports::reserve();
        let config = |folder: &Path| {
            let config = format!(
                "launch=gsqlite3\ngsqlite3-database={0}/db\ngsqlite3-dnssec=yes\ngsqlite3-pragma-synchronous=0\n\
                 socket-dir={0}\nlocal-address={address}\nsecurity-poll-suffix=\ndnsupdate=yes\n\
                 allow-dnsupdate-from=127.0.0.1\nallow-axfr-ips=127.0.0.1\ndistributor-threads=1\n",
                folder.display()
            );
            fs::write(folder.join("pdns.conf"), &config).unwrap();
            let run = |command: &mut Command| {
                let output = command.current_dir(folder).output().unwrap();
                assert!(output.status.success(), "{command:?}: {output:?}");
            };
            run(programs::command("sqlite3")
                .args(["db", ".read /usr/share/pdns-backend-sqlite3/schema/schema.sqlite3.sql"]));
            for line in [
                "load-zone example.com zone".into(),
                format!("import-tsig-key moorline hmac-sha256 {SECRET}"),
                format!("import-tsig-key admin hmac-sha256 {SECRET}"),
                "set-meta example.com TSIG-ALLOW-DNSUPDATE moorline admin".into(),
                "set-meta example.com TSIG-ALLOW-AXFR moorline".to_owned(),
            ] {
                run(programs::command("pdnsutil").arg("--config-dir=.").args(line.split(' ')));
            }
            config
        };
        Self::start("pdns_server", &["--config-dir=."], address, config, "").loaded()
    }

    fn loaded(self) -> Self {
        self.serial();
        self
    }

    fn start(
        program: &str,
        flags: &[&str],
        address: SocketAddr,
        config: impl Fn(&Path) -> String,
        records: &str,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let apex = "$TTL 300\n@ SOA ns admin 1 60 60 600 5\n@ NS ns\nns A 127.0.0.1\n";
        fs::write(folder.path().join("zone"), format!("{apex}{records}\n")).unwrap();
        ["second-zone", "child-zone"].iter().for_each(|file| fs::write(folder.path().join(file), apex).unwrap());
        fs::write(folder.path().join("config"), config(folder.path())).unwrap();
        let mut command = programs::command(program);
        let config_path = folder.path().join("config");
        command.current_dir(folder.path());
        command.args(flags.iter().map(|flag| if *flag == "config" { config_path.as_path() } else { Path::new(flag) }));
        let server = Self { address, process: Process::start(program, folder.path(), &mut command), command, folder };
        dns::query(address, "example.com", "SOA");
        server
    }

    /// Brings it back after `process.stop()`.
    pub fn start_again(&mut self) {
        self.process = Process::start("nameserver", self.folder.path(), &mut self.command);
        self.serial();
    }

    /// A DnsProvider's spec, written as carelessly as people do. It also makes the Secret.
    pub fn spec(&self, cluster: &Cluster) -> Value {
        put_secret(cluster, "tsig", &[("secret", &format!("{SECRET}\n"))]);
        let tsig = json!({"keyName": "Moorline.", "algorithm": "HMAC-SHA256.", "secretRef": {"name": "tsig", "key": "secret"}});
        json!({"zones": ["Example.COM."], "rfc2136": {"server": self.address, "tsig": tsig}})
    }

    pub fn serial(&self) -> u32 {
        wait::until_ok("the zone to load", || {
            let soa = dns::values(self.address, "example.com", "SOA");
            soa.first().and_then(|soa| soa.split(' ').nth(2)?.parse().ok()).ok_or("no SOA")
        })
    }

    pub fn values(&self, name: &str, type_: &str) -> Vec<String> {
        dns::values(self.address, name, type_)
    }

    /// Every record but the SOA.
    pub fn records(&self) -> Vec<String> {
        let mut lines = dns::query(self.address, "example.com", "AXFR").lines();
        lines.retain(|line| !line.contains("\tSOA\t"));
        lines
    }

    /// Replaces a record set as someone else would. With no value it is deleted.
    pub fn replace(&self, name: &str, type_: &str, value: Option<&str>) {
        self.replace_in("example.com", name, type_, value);
    }

    pub fn replace_in(&self, zone: &str, name: &str, type_: &str, value: Option<&str>) {
        let name = Name::from_ascii(format!("{name}.")).unwrap();
        let (mut update, mut delete) =
            (dns::question(zone, "SOA"), Record::update0(name.clone(), 0, type_.parse().unwrap()));
        (update.metadata.op_code, delete.dns_class) = (OpCode::Update, DNSClass::ANY);
        let data = value.map(|value| match type_ {
            "A" => RData::A(value.parse().unwrap()),
            "CNAME" => RData::CNAME(CNAME(Name::from_ascii(value).unwrap())),
            "NS" => RData::NS(NS(Name::from_ascii(value).unwrap())),
            _ => RData::TXT(TXT::try_new([value.as_bytes()].into_iter()).unwrap()),
        });
        update.authorities.extend([delete].into_iter().chain(data.map(|data| Record::from_rdata(name, 300, data))));
        let (key, key_name) = (STANDARD.decode(SECRET).unwrap(), Name::from_ascii("admin").unwrap());
        let signer = TSigner::new(key, TsigAlgorithm::HmacSha256, key_name, 300).unwrap();
        update.finalize(&signer, k8s_openapi::jiff::Timestamp::now().as_second() as u64).unwrap();
        assert_eq!(dns::over_tcp(self.address, &update).unwrap().0.response_code, ResponseCode::NoError);
    }
}
