//! The requests that an uninstall sends. A missing object or CRD is no error, so an uninstall can be run again.

use kube::api::{DeleteParams, Patch};
use serde::Serialize;

use crate::{
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        request::ApiRequest,
        view::{Meta, MetadataOnly, MoorlineConfig},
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

    pub async fn list<K>(&self, scope: Scope<K>) -> Result<Vec<Meta>, ApiError> {
        match list::<MetadataOnly, _>(self.cluster, &scope.metadata_only()).await {
            Err(ApiError::CrdsMissing) => Ok(Vec::new()),
            objects => Ok(objects?.into_iter().map(|object| object.metadata).collect()),
        }
    }

    pub async fn patch(&self, kind: &Kind, key: &ObjectKey, patch: &impl Serialize) -> Result<(), ApiError> {
        self.write(ApiRequest::patch(kind, key, &Patch::Merge(patch))?).await
    }

    pub async fn delete(&self, kind: &Kind, key: &ObjectKey) -> Result<(), ApiError> {
        self.write(ApiRequest::delete(kind, key, &DeleteParams::default())?).await
    }

    pub async fn write(&self, call: ApiRequest<'_>) -> Result<(), ApiError> {
        if self.dry_run {
            return Ok(());
        }
        match self.cluster.call(call).await {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
