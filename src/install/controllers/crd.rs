//! Lets the deletion of one of Moorline's CRDs finish.
//!
//! Deleting a CRD deletes its objects, but is no request to withdraw their DNS records or subnets. So the other
//! controllers do not finalize those objects, and this controller removes the finalizers.
//!
//! - Watches: the CRDs that the caches report as terminating. It needs no watch on the API server.
//! - Owns: nothing.
//! - Writes: `metadata.finalizers` of a terminating CRD's objects.

use std::time::Duration;

use crate::{
    controller::{Action, Queue, ReconcileError, Reconciler, Watch, writer::Writer},
    install::finalizers,
    k8s::{
        cache::{CrdState, Scope, list},
        error::ApiError,
        kind::our_kinds,
        view::MetadataOnly,
    },
    operator::Operator,
};

const RECHECK_AFTER: Duration = Duration::from_secs(2);

pub struct CrdReconciler<'a> {
    pub operator: &'a Operator,
    pub writer: Writer,
}

impl Reconciler for CrdReconciler<'_> {
    const NAME: &'static str = "crd";
    /// Deleting `crds/` terminates all the CRDs at once.
    const CONCURRENCY: usize = 6;
    /// The CRD's name, such as `subnetpools.moorline.dev`.
    type Key = String;

    fn watches<'a>(&'a self, queue: &'a Queue<String>) -> Vec<Watch<'a>> {
        let terminating = self.operator.cache_factory.terminating_crds();
        vec![Watch::channel(terminating.clone(), move || {
            for crd in terminating.borrow().iter() {
                queue.add(crd.clone());
            }
        })]
    }

    async fn reconcile(&self, crd: String) -> Result<Action, ReconcileError> {
        let cluster = &self.operator.cluster;
        let Some(kind) = our_kinds().into_iter().find(|kind| kind.to_string() == crd) else {
            return Ok(Action::AwaitChange);
        };
        let objects = match list::<MetadataOnly, _>(cluster, &Scope::all(kind).metadata_only()).await {
            Err(ApiError::CrdsMissing) => return Ok(Action::AwaitChange),
            objects => objects?,
        };
        // The CRD is read after the list, which proves that the objects are not those of a reinstalled CRD.
        let state = CrdState::read(cluster, kind).await?;
        let Some(to_release) = plan(&state, objects) else { return Ok(Action::AwaitChange) };
        finalizers::remove_from(kind, to_release, |call| self.writer.send(call)).await?;
        Ok(Action::Requeue(RECHECK_AFTER))
    }
}

/// The objects to remove the finalizers from, or `None` if the CRD is not terminating.
fn plan(crd: &CrdState, mut objects: Vec<MetadataOnly>) -> Option<Vec<MetadataOnly>> {
    if !matches!(crd, CrdState::Terminating { .. }) {
        return None;
    }
    // If an object's deletion has not begun, its controller would add the finalizer again.
    objects.retain(|object| object.metadata.deleting);
    Some(objects)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::view::Meta;

    fn object(deleting: bool) -> MetadataOnly {
        MetadataOnly { metadata: Meta { deleting, ..Meta::default() } }
    }

    #[test]
    fn only_objects_that_are_being_deleted_are_released() {
        let terminating = CrdState::Terminating { since: Default::default() };
        assert_eq!(plan(&terminating, vec![object(false), object(true)]), Some(vec![object(true)]));
    }

    #[test]
    fn the_objects_of_an_installed_crd_keep_their_finalizers() {
        let installed = CrdState::Installed { uid: Default::default(), created: Default::default() };
        assert_eq!(plan(&installed, vec![object(true)]), None);
    }
}
