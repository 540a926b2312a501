use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// Names an object within its kind. The namespace is empty for a cluster-scoped object.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub namespace: Arc<str>,
    #[serde(default)]
    pub name: Arc<str>,
}

impl ObjectKey {
    pub fn new(namespace: impl Into<Arc<str>>, name: impl Into<Arc<str>>) -> Self {
        let namespace: Arc<str> = namespace.into();
        // The default `Arc<str>` is shared, so cluster-scoped keys allocate no namespace.
        let namespace = if namespace.is_empty() { Arc::default() } else { namespace };
        Self { namespace, name: name.into() }
    }

    /// The key of a cluster-scoped object.
    pub fn global(name: impl Into<Arc<str>>) -> Self {
        Self { namespace: Arc::default(), name: name.into() }
    }

    pub fn namespace(&self) -> Option<&str> {
        if self.namespace.is_empty() { None } else { Some(&self.namespace) }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace() {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}
