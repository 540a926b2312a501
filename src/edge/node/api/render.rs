//! Writes objects in the form that a client asks for. The encoding is always JSON, which client-go takes too.

use http::header;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{
    request::LocalRequest,
    response::{Reason, StatusError},
    table,
};
use crate::edge::{node::store::view::VersionedObject, resource::Resource};

const META_V1: &str = "meta.k8s.io/v1";

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Object,
    /// `PartialObjectMetadata`.
    Metadata,
    /// For kubectl. Each row has its object, or only that object's metadata.
    Table {
        with_object: bool,
    },
}

impl Format {
    /// Parses one entry of an `Accept` header. `None` if the local API cannot provide it.
    fn parse(media_range: &str, request: &LocalRequest) -> Option<Self> {
        let mut parts = media_range.split(';').map(str::trim);
        if !matches!(parts.next()?, "" | "*/*" | "application/*" | "application/json") {
            return None;
        }
        match parts.find_map(|parameter| parameter.strip_prefix("as=")) {
            None => Some(Self::Object),
            Some("Table") => Some(Self::Table { with_object: request.query.include_object == "Object" }),
            Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Some(Self::Metadata),
            Some(_) => None,
        }
    }
}

#[derive(Clone)]
pub struct Renderer {
    pub resource: Resource,
    format: Format,
    version_offset: u64,
}

/// An object or a list that has only a type and metadata.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TypedMetadata<'a, M> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub metadata: M,
}

pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    // Writing to a Vec cannot fail.
    let _ = serde_json::to_writer(out, value);
}

impl Renderer {
    pub fn new(resource: &Resource, request: &LocalRequest) -> Result<Self, StatusError> {
        let accept = request.header(header::ACCEPT);
        let format = match accept.split(',').find_map(|media_range| Format::parse(media_range, request)) {
            Some(format) => format,
            // A client that asks only for protobuf still picks its decoder by the response's Content-Type.
            None if accept.contains("protobuf") => Format::Object,
            None => return Err(StatusError::new(Reason::NotAcceptable, "the local API answers in JSON")),
        };
        Ok(Self { resource: resource.clone(), format, version_offset: request.query.version_offset })
    }

    /// A version as this client sees it. It is never 0, which means "any version" in a request.
    pub fn shown_version(&self, version: u64) -> u64 {
        version.saturating_sub(self.version_offset).max(1)
    }

    /// The API version and the kind of a single object in this format.
    pub fn object_type(&self) -> (&str, &str) {
        match self.format {
            Format::Object => (&self.resource.group_version, &self.resource.object_kind),
            Format::Metadata => (META_V1, "PartialObjectMetadata"),
            Format::Table { .. } => (META_V1, "Table"),
        }
    }

    /// Writes an object on its own. As a table, that is a list with one row.
    pub fn write_object(&self, served: &VersionedObject, out: &mut Vec<u8>) {
        if let Format::Table { .. } = self.format {
            self.write_list_start(
                ListMeta {
                    resource_version: Some(self.shown_version(served.version).to_string()),
                    ..ListMeta::default()
                },
                out,
            );
            self.write_item(served, out);
            out.extend(b"]}");
        } else {
            self.write_item(served, out);
        }
    }

    /// Writes all of a list that comes before its first item.
    pub fn write_list_start(&self, metadata: ListMeta, out: &mut Vec<u8>) {
        let (api_version, kind) = self.object_type();
        let is_table = matches!(self.format, Format::Table { .. });
        let kind = if is_table { kind.to_owned() } else { format!("{kind}List") };
        write_json(out, &TypedMetadata { api_version, kind: &kind, metadata });
        // Takes off the closing brace, so that more fields can follow.
        out.pop();
        if is_table {
            out.extend(br#","columnDefinitions":"#);
            write_json(out, &table::columns(&self.resource));
            out.extend(br#","rows":["#);
        } else {
            out.extend(br#","items":["#);
        }
    }

    /// Writes one element of a list.
    pub fn write_item(&self, served: &VersionedObject, out: &mut Vec<u8>) {
        let served = &VersionedObject { version: self.shown_version(served.version), object: served.object.clone() };
        match self.format {
            Format::Object => served.object.write(served.version, out),
            Format::Metadata => write_metadata(served, out),
            Format::Table { with_object } => {
                out.extend(br#"{"cells":"#);
                write_json(out, &table::cells(&self.resource, &served.object.read::<Value>()));
                out.extend(br#","object":"#);
                if with_object {
                    served.object.write(served.version, out)
                } else {
                    write_metadata(served, out)
                }
                out.push(b'}');
            }
        }
    }
}

fn write_metadata(served: &VersionedObject, out: &mut Vec<u8>) {
    #[derive(Deserialize)]
    struct HasMetadata<'a> {
        #[serde(borrow)]
        metadata: &'a RawValue,
    }
    let mut json = Vec::new();
    served.object.write(served.version, &mut json);
    let metadata = serde_json::from_slice::<HasMetadata>(&json).ok().map(|object| object.metadata);
    write_json(out, &TypedMetadata { api_version: META_V1, kind: "PartialObjectMetadata", metadata });
}
