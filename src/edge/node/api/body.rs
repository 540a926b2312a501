//! Reads the few fields of request bodies that the daemon needs, from JSON or from Kubernetes' protobuf encoding.

use bytes::Bytes;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use prost::Message;
use serde_json::Value;

use crate::edge::protocol::Renewal;

const PROTOBUF_PREFIX: &[u8] = b"k8s\0";
/// Where a JSON body can name the version that it expects.
const VERSION_FIELDS: [&str; 2] = ["/metadata/resourceVersion", "/preconditions/resourceVersion"];

/// Kubernetes' `runtime.Unknown`, which wraps every protobuf body.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "1")]
    type_meta: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    object: Vec<u8>,
}

/// Any object, reduced to its resource version.
#[derive(Message)]
struct Versioned {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "6")]
    resource_version: String,
}

#[derive(Message)]
struct ProtoTokenRequest {
    #[prost(message, optional, tag = "2")]
    spec: Option<ProtoTokenSpec>,
}

#[derive(Message)]
struct ProtoTokenSpec {
    #[prost(string, repeated, tag = "1")]
    audiences: Vec<String>,
    #[prost(message, optional, tag = "3")]
    bound_to: Option<ProtoBoundObject>,
    #[prost(int64, optional, tag = "4")]
    seconds: Option<i64>,
}

#[derive(Message)]
struct ProtoBoundObject {
    #[prost(string, optional, tag = "1")]
    kind: Option<String>,
    #[prost(string, optional, tag = "2")]
    api_version: Option<String>,
    #[prost(string, optional, tag = "3")]
    name: Option<String>,
    #[prost(string, optional, tag = "4")]
    uid: Option<String>,
}

/// What a client can change in a Lease, as far as [`lease_renewal`] leaves it. Parts that are only compared stay encoded.
#[derive(Clone, PartialEq, Message)]
pub struct LeaseContent {
    #[prost(message, optional, tag = "1")]
    metadata: Option<LeaseMetadata>,
    #[prost(message, optional, tag = "2")]
    spec: Option<LeaseSpec>,
}

#[derive(Clone, PartialEq, Message)]
struct LeaseMetadata {
    #[prost(string, tag = "6")]
    resource_version: String,
    #[prost(bytes = "vec", repeated, tag = "11")]
    labels: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "12")]
    annotations: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "13")]
    owners: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
struct LeaseSpec {
    #[prost(string, tag = "1")]
    holder: String,
    #[prost(int32, tag = "2")]
    seconds: i32,
    #[prost(message, optional, tag = "4")]
    renew_time: Option<ProtoTime>,
}

#[derive(Clone, PartialEq, Message)]
struct ProtoTime {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

fn envelope(body: &[u8]) -> Option<Envelope> {
    Envelope::decode(body.strip_prefix(PROTOBUF_PREFIX)?).ok()
}

pub fn token_spec(body: &[u8]) -> Option<TokenRequestSpec> {
    let Some(envelope) = envelope(body) else {
        return serde_json::from_slice::<TokenRequest>(body).ok().map(|request| request.spec);
    };
    let ProtoTokenSpec { audiences, bound_to, seconds } = ProtoTokenRequest::decode(&*envelope.object).ok()?.spec?;
    let bound =
        |ProtoBoundObject { kind, api_version, name, uid }| BoundObjectReference { api_version, kind, name, uid };
    Some(TokenRequestSpec { audiences, bound_object_ref: bound_to.map(bound), expiration_seconds: seconds })
}

/// Splits a Lease in protobuf, which is how a kubelet sends it, into what each renewal changes and the rest.
pub fn lease_renewal(body: &[u8]) -> Option<(Renewal, LeaseContent)> {
    let mut content = LeaseContent::decode(&*envelope(body)?.object).ok()?;
    let resource_version = std::mem::take(&mut content.metadata.as_mut()?.resource_version);
    let ProtoTime { seconds, nanos } = content.spec.as_mut()?.renew_time.take()?;
    let time = seconds.checked_mul(1_000_000)?.checked_add((nanos / 1000).into())?;
    Some((Renewal { time, resource_version }, content))
}

/// The resource version on which a write is conditional.
pub fn expected_version(body: &[u8]) -> Option<String> {
    if let Some(envelope) = envelope(body) {
        return Some(Versioned::decode(&*envelope.object).ok()?.metadata?.resource_version);
    }
    let json: Value = serde_json::from_slice(body).ok()?;
    VERSION_FIELDS.iter().find_map(|field| json.pointer(field)?.as_str()).map(Into::into)
}

pub fn with_expected_version(body: &[u8], version: &str) -> Option<Bytes> {
    if let Some(mut envelope) = envelope(body) {
        // Protobuf merges a field that occurs twice, so appending the version works without decoding the object.
        let metadata = Some(Metadata { resource_version: version.into() });
        envelope.object.extend(Versioned { metadata }.encode_to_vec());
        return Some([PROTOBUF_PREFIX, &envelope.encode_to_vec()].concat().into());
    }
    let mut json: Value = serde_json::from_slice(body).ok()?;
    for field in VERSION_FIELDS {
        if let Some(expected) = json.pointer_mut(field) {
            *expected = version.into();
        }
    }
    Some(json.to_string().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A TokenRequest with a version in its metadata, as client-go lays it out.
    const TOKEN_REQUEST: &[u8] =
        b"k8s\0\x0a\x00\x12\x20\x0a\x03\x32\x017\x12\x19\x0a\x03api\x1a\x0f\x0a\x03Pod\x1a\x03web\x22\x03u-1\x20\x97\x1c";

    #[test]
    fn a_new_version_keeps_the_rest_of_a_protobuf_body() {
        let rewritten = with_expected_version(TOKEN_REQUEST, "42").unwrap();
        assert_eq!([TOKEN_REQUEST, &rewritten].map(|body| expected_version(body).unwrap()), ["7", "42"]);
        let spec = token_spec(&rewritten).unwrap();
        assert_eq!((spec.expiration_seconds, spec.bound_object_ref.unwrap().uid.as_deref()), (Some(3607), Some("u-1")));
    }

    #[test]
    fn a_corrupt_body_keeps_the_version_that_was_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            // The larger of two draws, since long bodies are more likely to decode.
            let length = random.usize(1..=TOKEN_REQUEST.len()).max(random.usize(1..=TOKEN_REQUEST.len()));
            let mut body = TOKEN_REQUEST[..length].to_vec();
            let place = random.usize(..body.len());
            body[place] = random.u8(..);
            let _ = (token_spec(&body), lease_renewal(&body));
            if expected_version(&body).is_some() {
                assert_eq!(expected_version(&with_expected_version(&body, "9").unwrap()).as_deref(), Some("9"));
            }
        }
    }
}
