//! The error of a reconcile.

use crate::{
    k8s::error::{ApiError, ErrorClass},
    util::error::Error,
};

/// Why a reconcile did not finish. Its class decides how soon the queue retries the key.
#[derive(Debug, thiserror::Error)]
#[error("{source}")]
pub struct ReconcileError {
    pub class: ErrorClass,
    source: Error,
}

impl ReconcileError {
    pub fn new(class: ErrorClass, source: impl Into<Error>) -> Self {
        Self { class, source: source.into() }
    }
}

impl From<ApiError> for ReconcileError {
    fn from(error: ApiError) -> Self {
        Self::new(error.class(), error)
    }
}
