//! Keeps the annotations that carry through a backup what a status would lose.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    controller::writer::{PatchType, Writer},
    k8s::{
        cache::{Cache, View},
        error::ApiError,
        view::Meta,
    },
};

/// The annotations that differ from what they should be. `None` removes one.
#[derive(Default, Serialize)]
pub struct Annotate(BTreeMap<&'static str, Option<String>>);

impl Annotate {
    pub fn set(&mut self, meta: &Meta, key: &'static str, value: Option<String>) {
        if !meta.deleting && meta.annotations.get(key) != value.as_ref() {
            self.0.insert(key, value);
        }
    }

    pub fn is_needed(&self) -> bool {
        !self.0.is_empty()
    }

    pub async fn write<T: View>(&self, writer: &Writer, cache: &Cache<T>, meta: &Meta) -> Result<(), ApiError> {
        #[derive(Serialize)]
        struct Patch<'a> {
            metadata: Metadata<'a>,
        }
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata<'a> {
            resource_version: &'a str,
            annotations: &'a Annotate,
        }
        let metadata = Metadata { resource_version: &meta.resource_version, annotations: self };
        writer.patch(cache, &meta.key, PatchType::Merge, &Patch { metadata }).await
    }
}
