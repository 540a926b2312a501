//! The requests that an uninstall sends. A missing object or CRD is no error, so an uninstall can be run again.

use http::Method;
use serde::Serialize;

use crate::{
    controller::writer::PatchType,
    k8s::{
        cache::{Scope, list},
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        view::{Bare, Meta, MoorlineConfig},
    },
    settings::config_key,
};

pub struct Client<'a> {
    pub cluster: &'a Cluster,
    /// Skips every write.
    pub dry_run: bool,
}

impl Client<'_> {
    pub async fn config(&self) -> Result<Option<MoorlineConfig>, ApiError> {
        match self.cluster.get(&kind::MOORLINE_CONFIG, &config_key()).await {
            Err(ApiError::CrdsMissing) => Ok(None),
            result => result,
        }
    }

    pub async fn list(&self, scope: Scope) -> Result<Vec<Meta>, ApiError> {
        match list::<Bare>(self.cluster, &scope.metadata_only()).await {
            Err(ApiError::CrdsMissing) => Ok(Vec::new()),
            objects => Ok(objects?.into_iter().map(|object| object.metadata).collect()),
        }
    }

    pub async fn patch(&self, kind: &Kind, key: &ObjectKey, patch: &impl Serialize) -> Result<(), ApiError> {
        self.write(PatchType::Merge.call(kind, kind.object_path(key), patch)?).await
    }

    pub async fn delete(&self, kind: &Kind, key: &ObjectKey) -> Result<(), ApiError> {
        self.write(Call { method: Method::DELETE, ..Call::get(kind, kind.object_path(key)) }).await
    }

    pub async fn write(&self, call: Call<'_>) -> Result<(), ApiError> {
        if self.dry_run {
            return Ok(());
        }
        match self.cluster.call(call).await {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
