//! A stand-in for Cloudflare's API, with the zone example.com. It enforces the documented limits of the free plan.

use std::time::{Duration, Instant};

use http::{Request, Response};
use serde_json::{Value, json};

use super::{mock::Mock, put_secret};
use crate::cluster::{Cluster, items, text};

const ZONE_ID: &str = "023e105f4ecef8ad9ca31a8372d0c353";
const TOKEN: &str = "only-for-tests";
/// Far fewer than a client may ask for, so that every listing of some size has several pages.
const PAGE_SIZE: usize = 100;

#[derive(Default)]
pub struct State {
    pub records: Vec<Value>,
    /// When each request arrived, and its method and URI.
    pub requests: Vec<(Instant, String)>,
    /// Until then, every request gets the status 429.
    pub blocked_until: Option<Instant>,
    /// The requests that were refused because they broke a rule.
    pub violations: Vec<String>,
    last_id: u64,
}

pub struct Cloudflare(pub Mock<State>);

impl Cloudflare {
    pub fn start() -> Self {
        Self(Mock::start(respond))
    }

    /// A DnsProvider's spec. It also makes the Secret.
    pub fn spec(&self, cluster: &Cluster) -> Value {
        put_secret(cluster, "cloudflare", &[("token", &format!("{TOKEN}\n"))]);
        let (endpoint, token) =
            (format!("http://{}/client/v4", self.0.address), json!({"name": "cloudflare", "key": "token"}));
        json!({"zones": ["example.com"], "cloudflare": {"zoneID": ZONE_ID, "endpoint": endpoint, "tokenSecretRef": token}})
    }

    pub fn records(&self, name: &str, type_: &str) -> Vec<Value> {
        self.0
            .state()
            .records
            .iter()
            .filter(|record| record["name"] == name && record["type"] == type_)
            .cloned()
            .collect()
    }

    /// As in a zone file, sorted.
    pub fn values(&self, name: &str, type_: &str) -> Vec<String> {
        let value = |record: &Value| match record["priority"].as_u64() {
            Some(priority) => format!("{priority} {}", text(&record["content"])),
            None => text(&record["content"]).into(),
        };
        let mut values: Vec<_> = self.records(name, type_).iter().map(value).collect();
        values.sort();
        values
    }

    /// Replaces a record set as someone else would.
    pub fn replace(&self, name: &str, type_: &str, content: &str) {
        let mut state = self.0.state();
        state.records.retain(|record| !(record["name"] == name && record["type"] == type_));
        state.store(&json!({"name": name, "type": type_, "content": content, "ttl": 1})).unwrap();
    }
}

impl State {
    /// Validates a record, and adds it with the fields that Cloudflare derives.
    fn store(&mut self, sent: &Value) -> Result<Value, String> {
        let (mut record, type_, data) = (sent.clone(), text(&sent["type"]), &sent["data"]);
        let (ttl, is_proxied) = (sent["ttl"].as_u64().unwrap_or(0), sent["proxied"] == true);
        if !(ttl == 1 || (60..=86_400).contains(&ttl)) {
            return Err("TTL must be between 60 and 86400 seconds, or 1 for Automatic.".into());
        }
        if is_proxied && !["A", "AAAA", "CNAME"].contains(&type_) {
            return Err("This record type cannot be proxied.".into());
        }
        match type_ {
            "SRV" | "CAA" | "HTTPS" if !data.is_object() => return Err(format!("{type_} needs data.")),
            "MX" if !sent["priority"].is_u64() => return Err("MX needs a priority.".into()),
            "SRV" => {
                record["priority"] = data["priority"].clone();
                record["content"] = format!("{} {} {}", data["weight"], data["port"], text(&data["target"])).into();
            }
            "CAA" => record["content"] = format!("{} {} {}", data["flags"], text(&data["tag"]), data["value"]).into(),
            "HTTPS" => {
                record["content"] =
                    format!("{} {} {}", data["priority"], text(&data["target"]), text(&data["value"])).into();
            }
            _ => {}
        }
        for other in self.records.iter().filter(|other| other["name"] == sent["name"]) {
            let types = [text(&other["type"]), type_];
            if types[0] == type_ && (&other["content"], &other["priority"]) == (&record["content"], &record["priority"])
            {
                return Err("An identical record already exists.".into());
            }
            let is_host = |type_: &&str| ["A", "AAAA", "CNAME"].contains(type_);
            if types.contains(&"CNAME") && (types.iter().all(is_host) || sent["name"] != "example.com") {
                return Err("An A, AAAA, or CNAME record with that host already exists.".into());
            }
        }
        self.last_id += 1;
        if record["id"].is_null() {
            record["id"] = format!("{:032x}", self.last_id).into();
        }
        (record["proxied"], record["ttl"]) = (is_proxied.into(), if is_proxied { 1 } else { ttl }.into());
        self.records.push(record.clone());
        Ok(record)
    }

    fn remove(&mut self, sent: &Value) -> Result<(), String> {
        let index =
            self.records.iter().position(|record| record["id"] == sent["id"]).ok_or("Record does not exist.")?;
        self.records.remove(index);
        Ok(())
    }

    fn run_batch(&mut self, batch: &Value) -> Result<Value, String> {
        if ["deletes", "patches", "puts", "posts"].iter().map(|key| items(&batch[key]).count()).sum::<usize>() > 200 {
            return Err("A batch may have 200 changes.".into());
        }
        items(&batch["deletes"]).try_for_each(|record| self.remove(record))?;
        for record in items(&batch["puts"]) {
            self.remove(record)?;
            self.store(record)?;
        }
        let posts: Result<Vec<_>, _> = items(&batch["posts"]).map(|record| self.store(record)).collect();
        Ok(
            json!({"deletes": batch["deletes"], "patches": null, "posts": Some(posts?).filter(|posts| !posts.is_empty())}),
        )
    }

    fn list(&self, query: &str) -> Value {
        let parameter = |key: &str| query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let escapes = [("%2E", "."), ("%2D", "-"), ("%5F", "_"), ("%2A", "*")];
        let name = parameter("name")
            .map(|name| escapes.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)));
        let found: Vec<_> =
            self.records.iter().filter(|r| name.as_ref().is_none_or(|name| r["name"] == **name)).collect();
        let page: usize = parameter("page").map_or(1, |page| page.parse().unwrap());
        let result = found.chunks(PAGE_SIZE).nth(page - 1).unwrap_or_default();
        json!({"success": true, "result": result, "result_info": {"page": page, "total_pages": found.len().div_ceil(PAGE_SIZE)}})
    }
}

fn failure(status: u16, message: &str) -> Response<Value> {
    let body = json!({"success": false, "errors": [{"code": 1000, "message": message}], "result": null});
    Response::builder().status(status).header("retry-after", "2").body(body).unwrap()
}

fn respond(state: &mut State, request: &Request<Value>) -> Response<Value> {
    let now = Instant::now();
    state.requests.push((now, format!("{} {}", request.method(), request.uri())));
    if state.requests.iter().filter(|(time, _)| now - *time < Duration::from_secs(300)).count() > 1200 {
        state.violations.push("over 1,200 requests in five minutes".into());
        state.blocked_until = Some(now + Duration::from_secs(300));
    }
    if state.blocked_until.is_some_and(|until| now < until) {
        return failure(429, "Please wait and consider throttling your request speed");
    }
    if request.headers().get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return failure(403, "Invalid access token");
    }
    let path = request.uri().path().strip_prefix(&format!("/client/v4/zones/{ZONE_ID}"));
    match (request.method().as_str(), path) {
        ("GET", Some("")) => {
            Response::new(json!({"success": true, "result": {"name": "example.com", "status": "active"}}))
        }
        ("GET", Some("/dns_records")) => Response::new(state.list(request.uri().query().unwrap_or_default())),
        ("POST", Some("/dns_records/batch")) => {
            let before = state.records.clone();
            match state.run_batch(request.body()) {
                Ok(result) => Response::new(json!({"success": true, "result": result})),
                Err(message) => {
                    state.records = before;
                    state.violations.push(message.clone());
                    failure(400, &message)
                }
            }
        }
        _ => failure(404, "Could not route to it, perhaps your object identifier is invalid?"),
    }
}
