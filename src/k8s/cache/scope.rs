use crate::k8s::{
    cluster::{Call, JSON},
    key::ObjectKey,
    kind::Kind,
};

pub(super) const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Freshness {
    Latest,
    /// From the API server's memory. That can be several times as fast, but may lag until the watch has caught up.
    Cached,
}

/// The objects that one watch covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    pub(super) kind: Kind,
    namespace: Option<String>,
    labels: Option<String>,
    fields: Vec<String>,
    metadata_only: bool,
    pub(super) optional: bool,
    pub(super) retains: bool,
    pub(super) first_list: Freshness,
}

impl Scope {
    pub fn all(kind: &Kind) -> Self {
        let kind = kind.clone();
        Self {
            kind,
            namespace: None,
            labels: None,
            fields: Vec::new(),
            metadata_only: false,
            optional: false,
            retains: false,
            first_list: Freshness::Latest,
        }
    }

    pub fn one(kind: &Kind, key: &ObjectKey) -> Self {
        Self::all(kind).in_namespace(key.namespace()).with_field("metadata.name", &key.name)
    }

    pub fn in_namespace(self, namespace: Option<&str>) -> Self {
        Self { namespace: namespace.map(String::from).or(self.namespace), ..self }
    }

    pub fn with_labels(self, selector: &str) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    pub fn with_field(mut self, field: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        self.fields.push(format!("{field}={value}"));
        self
    }

    /// The API server then sends nothing but `metadata`.
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    /// A cluster that does not serve the kind then counts as having none.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Objects that are deleted along with their CRD then stay in the cache, not marked as deleting. They stay until
    /// they are made again, or for [`super::RESTORE_GRACE`] after the CRD has returned.
    pub fn retaining(self) -> Self {
        Self { retains: true, ..self }
    }

    /// Later lists are always the latest, so that a cache goes back in time only if the cluster does.
    pub fn with_first_list(self, first_list: Freshness) -> Self {
        Self { first_list, ..self }
    }

    pub(super) fn list(&self, query: &[(&str, &str)]) -> Call<'_> {
        self.call(query, METADATA_LIST)
    }

    pub(super) fn watch(&self, query: &[(&str, &str)]) -> Call<'_> {
        self.call(query, METADATA)
    }

    fn call(&self, query: &[(&str, &str)], metadata_type: &'static str) -> Call<'_> {
        let fields = self.fields.join(",");
        let selectors = [("labelSelector", self.labels.as_deref().unwrap_or_default()), ("fieldSelector", &fields)];
        let pairs = query.iter().chain(&selectors).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let path = format!("{}?{query}", self.kind.collection_path(self.namespace.as_deref()));
        Call { accept: if self.metadata_only { metadata_type } else { JSON }, ..Call::get(&self.kind, path) }
    }
}
