//! moto as Route 53, behind a front that adds what AWS documents and moto lacks.

use std::{
    collections::{HashSet, VecDeque},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::{http, put_secret};
use crate::{TOKIO, cluster::Cluster, ports, process::Process, programs, wait};

/// moto learns from the signature's scope which service is meant, and checks nothing else of it.
const XML: &str = "Content-Type: application/xml\r\n\
    Authorization: AWS4-HMAC-SHA256 Credential=x/20200101/us-east-1/route53/aws4_request, SignedHeaders=host, Signature=x";
const XMLNS: &str = "xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\"";
pub const KEY_ID: &str = "AKIDONLYFORTESTS";

#[derive(Default)]
pub struct Front {
    /// The status, code and message with which to answer the next requests.
    pub refusals: VecDeque<(u16, &'static str, &'static str)>,
    /// Each request, as its method and path.
    pub requests: Vec<String>,
    /// Requests that AWS would not have taken.
    pub violations: Vec<String>,
    /// Refuses every change, as AWS does for a role that may only read.
    pub is_read_only: bool,
    changes: HashSet<String>,
    /// When the account's allowance of changes will be whole again.
    allowance_full_at: Option<Instant>,
}

pub struct Moto {
    pub front: Arc<Mutex<Front>>,
    endpoint: SocketAddr,
    address: SocketAddr,
    zone: String,
    _task: AbortOnDropHandle<()>,
    _process: Process,
    _folder: TempDir,
}

/// The text of each element of this name.
fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let (open, close) = (format!("<{name}>"), format!("</{name}>"));
    xml.split(&open).skip(1).filter_map(|rest| Some(rest.split_once(&close)?.0.trim())).collect()
}

impl Moto {
    pub fn start() -> Self {
        let (folder, address, endpoint) = (tempfile::tempdir().unwrap(), ports::reserve(), ports::reserve());
        let mut command = programs::command("moto_server");
        command.args(["-H", "127.0.0.1", "-p", &address.port().to_string()]).env("AWS_EC2_METADATA_DISABLED", "true");
        let _process = Process::start("moto", folder.path(), &mut command);
        let fields = "<Name>example.com.</Name><CallerReference>test</CallerReference>";
        let request = format!("<CreateHostedZoneRequest {XMLNS}>{fields}</CreateHostedZoneRequest>");
        let created = wait::until_ok("moto", || http(address, "POST /2013-04-01/hostedzone", XML, &request));

        let (front, listener) = (Arc::<Mutex<Front>>::default(), TOKIO.block_on(TcpListener::bind(endpoint)).unwrap());
        let shared = front.clone();
        let _task = AbortOnDropHandle::new(TOKIO.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let front = shared.clone();
                let service = service_fn(move |request| forward(front.clone(), address, request));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        }));
        Self { front, endpoint, address, zone: elements(&created, "Id")[0].into(), _task, _process, _folder: folder }
    }

    /// A DnsProvider's spec. It also makes the Secret.
    pub fn spec(&self, cluster: &Cluster) -> Value {
        put_secret(
            cluster,
            "aws",
            &[("AWS_ACCESS_KEY_ID", &format!("{KEY_ID}\n")), ("AWS_SECRET_ACCESS_KEY", "none\n")],
        );
        let endpoint = format!("http://{}", self.endpoint);
        let route53 = json!({"hostedZoneID": self.zone, "endpoint": endpoint, "credentialsSecretRef": {"name": "aws"}});
        json!({"zones": ["example.com"], "route53": route53})
    }

    /// Each value but the apex's NS and SOA, as `name type value`, sorted.
    pub fn records(&self) -> Vec<String> {
        let line = format!("GET /2013-04-01{}/rrset?maxitems=100000", self.zone);
        let (listing, mut lines) =
            (http(self.address, &line, XML, "").unwrap().replace("&#34;", "").replace('"', ""), Vec::new());
        for set in elements(&listing, "ResourceRecordSet") {
            let (name, type_) = (elements(set, "Name")[0].trim_end_matches('.'), elements(set, "Type")[0]);
            let values = [elements(set, "Value"), elements(set, "DNSName")].concat();
            lines.extend(
                values
                    .iter()
                    .filter(|_| name != "example.com" || !["NS", "SOA"].contains(&type_))
                    .map(|value| format!("{name} {type_} {value}")),
            );
        }
        lines.sort();
        lines
    }

    pub fn values(&self, name: &str, type_: &str) -> Vec<String> {
        let start = format!("{name} {type_} ");
        self.records().iter().filter_map(|line| line.strip_prefix(&start)).map(String::from).collect()
    }

    /// Writes a record set as someone else would.
    pub fn upsert(&self, name: &str, type_: &str, value: &str) {
        let records =
            format!("<ResourceRecords><ResourceRecord><Value>{value}</Value></ResourceRecord></ResourceRecords>");
        self.upsert_fields(name, type_, &format!("<TTL>300</TTL>{records}"));
    }

    pub fn upsert_fields(&self, name: &str, type_: &str, fields: &str) {
        let set = format!("<ResourceRecordSet><Name>{name}</Name><Type>{type_}</Type>{fields}</ResourceRecordSet>");
        let batch =
            format!("<ChangeBatch><Changes><Change><Action>UPSERT</Action>{set}</Change></Changes></ChangeBatch>");
        let request = format!("<ChangeResourceRecordSetsRequest {XMLNS}>{batch}</ChangeResourceRecordSetsRequest>");
        http(self.address, &format!("POST /2013-04-01{}/rrset/", self.zone), XML, &request).unwrap();
    }
}

async fn forward(
    front: Arc<Mutex<Front>>,
    moto: SocketAddr,
    request: Request<Incoming>,
) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8(body.collect().await?.to_bytes().into()).unwrap();
    let (line, values) = (format!("{} {}", head.method, head.uri), elements(&body, "Value"));
    let signature = head.headers.get("authorization").map_or("", |value| value.to_str().unwrap());
    let rules = [
        (values.len() <= 1000, "over 1,000 values"),
        (values.concat().replace("&quot;", "\"").len() <= 32_000, "over 32,000 characters"),
        (
            elements(&body, "ResourceRecordSet").iter().all(|set| elements(set, "Value").len() <= 400),
            "over 400 in a set",
        ),
        (signature.contains(KEY_ID) && signature.contains("/us-east-1/route53/aws4_request"), "not signed"),
    ];
    let refusal = {
        let mut front = front.lock().unwrap();
        front.violations.extend(rules.iter().filter(|(holds, _)| !holds).map(|(_, rule)| format!("{line}: {rule}")));
        front.requests.push(line.clone());
        // An account has 1,500 changes at once, and 100 a second.
        let (now, changes) = (Instant::now(), elements(&body, "Change").len() as u32);
        let full_at =
            front.allowance_full_at.map_or(now, |full_at| full_at.max(now)) + Duration::from_millis(10) * changes;
        if full_at - now > Duration::from_secs(15) {
            front.violations.push(format!("{line}: over 100 changes a second"));
        }
        front.allowance_full_at = Some(full_at);
        let denial = (front.is_read_only && changes > 0).then_some((403, "AccessDenied", "Not authorized."));
        front.refusals.pop_front().or(denial)
    };
    // Unlike AWS, moto refuses to create a set that it once had, even after its deletion.
    let body =
        elements(&body, "Change").into_iter().filter(|_| refusal.is_none()).fold(body.clone(), |body, change| {
            let is_repeated = !front.lock().unwrap().changes.insert(change.into());
            if is_repeated { body.replace(change, &change.replace(">CREATE<", ">UPSERT<")) } else { body }
        });
    let (status, answer) = match refusal {
        Some((status, code, message)) => (
            status,
            format!("<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"),
        ),
        None => match tokio::task::spawn_blocking(move || http(moto, &line, XML, &body)).await.unwrap() {
            Ok(answer) => (200, answer),
            Err(all) => all
                .split_once("\r\n\r\n")
                .map_or((502, all.clone()), |(head, body)| (head[9..12].parse().unwrap(), body.into())),
        },
    };
    Ok(Response::builder().status(status).body(answer.into()).unwrap())
}
