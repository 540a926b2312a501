//! Changes many objects, as an uninstall does in a large cluster.

use futures::{StreamExt, TryStreamExt, stream};

use crate::k8s::error::ApiError;

const CONCURRENT_OBJECTS: usize = 16;

/// Works on several objects at a time. Stops at the first error.
pub async fn for_each<T, F: Future<Output = Result<(), ApiError>>>(
    objects: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> F,
) -> Result<(), ApiError> {
    stream::iter(objects).map(work).buffer_unordered(CONCURRENT_OBJECTS).try_collect().await
}
