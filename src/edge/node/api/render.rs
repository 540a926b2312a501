//! Writes objects in the form that a client asks for. The encoding is always JSON, which client-go takes too.

use http::{StatusCode, header};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{request::Call, response::Refused, table};
use crate::edge::{node::store::view::Served, resource::Resource};

const META: &str = "meta.k8s.io/v1";

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Whole,
    Metadata,
    /// For kubectl. Each row has its object, or only that object's metadata.
    Table {
        with_object: bool,
    },
}

#[derive(Clone)]
pub struct Renderer {
    pub resource: Resource,
    form: Form,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Head<'a, M> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub metadata: M,
}

pub fn append(out: &mut Vec<u8>, value: &impl Serialize) {
    // Writing to a Vec cannot fail.
    let _ = serde_json::to_writer(out, value);
}

impl Renderer {
    pub fn new(resource: &Resource, call: &Call) -> Result<Self, Refused> {
        let form = call.header(header::ACCEPT).split(',').find_map(|offer| {
            let mut parts = offer.split(';').map(str::trim);
            parts.next().filter(|media| ["", "*/*", "application/*", "application/json"].contains(media))?;
            match parts.find_map(|part| part.strip_prefix("as=")) {
                None => Some(Form::Whole),
                Some("Table") => Some(Form::Table { with_object: call.query.include_object == "Object" }),
                Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Some(Form::Metadata),
                Some(_) => None,
            }
        });
        // A client that names only protobuf picks its decoder by the answer's type all the same.
        let form = form.or(call.header(header::ACCEPT).contains("protobuf").then_some(Form::Whole));
        let refusal = || Refused::new(StatusCode::NOT_ACCEPTABLE, "NotAcceptable", "the local API answers in JSON");
        Ok(Self { resource: resource.clone(), form: form.ok_or_else(refusal)? })
    }

    /// The API version and kind of one object.
    pub fn type_of_one(&self) -> (&str, &str) {
        match self.form {
            Form::Whole => (&self.resource.group_version, &self.resource.object_kind),
            Form::Metadata => (META, "PartialObjectMetadata"),
            Form::Table { .. } => (META, "Table"),
        }
    }

    pub fn one(&self, served: &Served, out: &mut Vec<u8>) {
        if let Form::Table { .. } = self.form {
            self.open_list(ListMeta { resource_version: Some(served.version.to_string()), ..ListMeta::default() }, out);
            self.item(served, out);
            out.extend(b"]}");
        } else {
            self.item(served, out);
        }
    }

    /// Writes all of a list that comes before its first item.
    pub fn open_list(&self, metadata: ListMeta, out: &mut Vec<u8>) {
        let (api_version, kind) = self.type_of_one();
        let is_table = matches!(self.form, Form::Table { .. });
        append(out, &Head { api_version, kind: &(kind.to_owned() + if is_table { "" } else { "List" }), metadata });
        out.pop();
        if is_table {
            out.extend(br#","columnDefinitions":"#);
            append(out, &table::columns(&self.resource));
        }
        out.extend(if is_table { &br#","rows":["#[..] } else { br#","items":["# });
    }

    pub fn item(&self, served: &Served, out: &mut Vec<u8>) {
        match self.form {
            Form::Whole => served.object.write(served.version, out),
            Form::Metadata => metadata(served, out),
            Form::Table { with_object } => {
                out.extend(br#"{"cells":"#);
                append(out, &table::cells(&self.resource, &served.object.read::<Value>()));
                out.extend(br#","object":"#);
                if with_object {
                    served.object.write(served.version, out)
                } else {
                    metadata(served, out)
                }
                out.push(b'}');
            }
        }
    }
}

fn metadata(served: &Served, out: &mut Vec<u8>) {
    #[derive(Deserialize)]
    struct Whole<'a> {
        #[serde(borrow)]
        metadata: &'a RawValue,
    }
    let mut json = Vec::new();
    served.object.write(served.version, &mut json);
    let metadata = serde_json::from_slice::<Whole>(&json).ok().map(|whole| whole.metadata);
    append(out, &Head { api_version: META, kind: "PartialObjectMetadata", metadata });
}
