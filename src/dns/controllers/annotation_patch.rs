//! Writes our own annotations. They hold what must survive a backup and restore, which loses every status.

use kube::api::Patch;

use crate::{
    controller::writer::Writer,
    k8s::{
        cache::{Cache, View},
        error::ApiError,
        patch::{AnnotationChanges, AnnotationsPatch, PatchMetadata},
        view::Meta,
    },
};

/// The annotations that differ from their desired values. `None` removes an annotation.
#[derive(Debug, Default, PartialEq)]
pub struct AnnotationPatch(pub AnnotationChanges);

impl AnnotationPatch {
    pub fn set(&mut self, meta: &Meta, key: &'static str, value: Option<String>) {
        if !meta.deleting && meta.annotations.get(key) != value.as_ref() {
            self.0.insert(key, value);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub async fn write<T: View>(&self, writer: &Writer, cache: &Cache<T>, meta: &Meta) -> Result<(), ApiError> {
        let metadata =
            PatchMetadata { uid: None, resource_version: Some(&meta.resource_version), annotations: self.0.clone() };
        let patch = AnnotationsPatch { metadata };
        writer.patch(cache, &meta.key, &Patch::Merge(&patch)).await
    }
}
