//! A strict stand-in for one of external-dns's webhook providers, with the zone example.com.

use http::{Request, Response};
use serde_json::{Value, json};

use super::mock::Mock;
use crate::cluster::{items, text};

const MEDIA_TYPE: &str = "application/external.dns.webhook+json;version=1";
/// `/adjustendpoints` raises a shorter TTL to this one, and adds a property.
pub const MIN_TTL: u64 = 120;

#[derive(Default)]
pub struct State {
    pub endpoints: Vec<Value>,
    /// Changes to this name fail, after the others of the call have been made.
    pub failing_name: String,
    /// The TTL that is stored, whatever `/adjustendpoints` has said.
    pub forced_ttl: Option<u64>,
    pub listings: usize,
    pub writes: usize,
    /// The requests that broke the protocol.
    pub violations: Vec<String>,
}

pub struct Webhook(pub Mock<State>);

impl Webhook {
    pub fn start() -> Self {
        Self(Mock::start(respond))
    }

    pub fn spec(&self) -> Value {
        json!({"zones": ["example.com"], "webhook": {"url": format!("http://{}/", self.0.address)}})
    }

    /// Sorted.
    pub fn values(&self, name: &str, type_: &str) -> Vec<String> {
        let state = self.0.state();
        let found = state.endpoints.iter().filter(|found| found["dnsName"] == name && found["recordType"] == type_);
        let mut values: Vec<_> =
            found.flat_map(|found| items(&found["targets"])).map(|target| text(target).to_owned()).collect();
        values.sort();
        values
    }

    /// Replaces a record set as someone else would.
    pub fn replace(&self, name: &str, type_: &str, value: &str) {
        let value = if type_ == "TXT" { format!("\"{value}\"") } else { value.into() };
        let endpoint =
            json!({"dnsName": name, "recordType": type_, "targets": [value], "recordTTL": 300, "labels": {"id": "7"}});
        let mut state = self.0.state();
        state.endpoints.retain(|other| !is_same_set(other, &endpoint));
        state.endpoints.push(endpoint);
    }
}

fn is_same_set(one: &Value, other: &Value) -> bool {
    (&one["dnsName"], &one["recordType"]) == (&other["dnsName"], &other["recordType"])
}

impl State {
    /// The old endpoint must be exactly what was listed.
    fn remove(&mut self, old: &Value) -> Result<(), String> {
        let index = self.endpoints.iter().position(|known| known == old).ok_or(format!("{old} does not exist"))?;
        self.endpoints.remove(index);
        Ok(())
    }

    fn add(&mut self, new: &Value) -> Result<(), String> {
        let clashes = |other: &Value| {
            other["dnsName"] == new["dnsName"]
                && (is_same_set(other, new) || [other, new].iter().any(|e| e["recordType"] == "CNAME"))
        };
        if self.endpoints.iter().any(clashes) || items(&new["targets"]).next().is_none() {
            return Err(format!("{new} cannot be added"));
        }
        if new["recordTTL"].as_u64() < Some(MIN_TTL) {
            return Err(format!("{new} has not been adjusted"));
        }
        let mut new = new.clone();
        if let Some(ttl) = self.forced_ttl {
            new["recordTTL"] = ttl.into();
        }
        self.endpoints.push(new);
        Ok(())
    }

    /// Returns whether every change was made. Like real servers, it creates before it deletes, and silently skips
    /// the names that its domain filter excludes.
    fn apply(&mut self, changes: &Value) -> Result<bool, String> {
        let list = |key| changes[key].as_array().ok_or(format!("{key} is missing"));
        let (old, new) = (list("updateOld")?, list("updateNew")?);
        if old.len() != new.len() || !old.iter().zip(new).all(|(old, new)| is_same_set(old, new)) {
            return Err("updateOld and updateNew do not match".into());
        }
        let creations = list("create")?.iter().map(|new| (None, Some(new)));
        let updates = old.iter().zip(new).map(|(old, new)| (Some(old), Some(new)));
        let mut is_complete = true;
        for (old, new) in creations.chain(updates).chain(list("delete")?.iter().map(|old| (Some(old), None))) {
            let name = old.or(new).map_or("", |endpoint| text(&endpoint["dnsName"]));
            if name == self.failing_name {
                is_complete = false;
            } else if !name.ends_with("excluded.example.com") {
                old.map_or(Ok(()), |old| self.remove(old))?;
                new.map_or(Ok(()), |new| self.add(new))?;
            }
        }
        Ok(is_complete)
    }
}

fn adjusted(endpoint: &Value) -> Value {
    let mut endpoint = endpoint.clone();
    endpoint["recordTTL"] = endpoint["recordTTL"].as_u64().unwrap_or(0).max(MIN_TTL).into();
    endpoint["providerSpecific"] = json!([{"name": "webhook/view", "value": "default"}]);
    endpoint
}

fn respond(state: &mut State, request: &Request<Value>) -> Response<Value> {
    let has_media_type = |header| request.headers().get(header).is_some_and(|value| value == MEDIA_TYPE);
    let outcome = match (request.method().as_str(), request.uri().path()) {
        ("GET", _) if !has_media_type("accept") => Err("the wrong Accept header".into()),
        ("POST", _) if !has_media_type("content-type") => Err("the wrong Content-Type header".into()),
        ("GET", "/") => Ok((200, json!({"include": ["example.com"], "exclude": ["excluded.example.com"]}))),
        ("GET", "/records") => {
            state.listings += 1;
            Ok((200, json!(state.endpoints)))
        }
        ("POST", "/adjustendpoints") => Ok((200, items(request.body()).map(adjusted).collect())),
        ("POST", "/records") => {
            state.writes += 1;
            state.apply(request.body()).map(|is_complete| (if is_complete { 204 } else { 500 }, Value::Null))
        }
        (method, path) => Err(format!("{method} {path}")),
    };
    let (status, body) = outcome.unwrap_or_else(|violation| {
        state.violations.push(violation);
        (400, Value::Null)
    });
    Response::builder().status(status).header("content-type", MEDIA_TYPE).body(body).unwrap()
}
