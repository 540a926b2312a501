//! `moorline plan`: what the operator would change at each provider. It runs the operator's own model and planners,
//! and writes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    inputs::InputCollector,
    model::{self, Inputs, Model, RecordKey},
    name::Name,
    owner_id,
    providers::{
        AnyProvider, Error, Provider, Secrets, Session, Setup, Verb,
        registry::{AdoptableSet, Wanted},
        secret_names, with_provider,
    },
    records::ProviderError,
};
use crate::{
    api::DeletionPolicy,
    k8s::{cache::CacheFactory, cluster::Cluster, key::ObjectKey, kind, view},
    settings::{LiveSettings, Settings, config_key},
};

/// The output of `moorline plan -o json`.
#[derive(Serialize)]
pub struct Preview {
    pub version: u32,
    pub providers: Vec<ProviderPreview>,
    /// The names that are not sent to any provider, and why.
    pub problems: Vec<Problem>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProviderPreview {
    pub name: String,
    pub r#type: &'static str,
    pub dry_run: bool,
    /// Why the provider could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    /// What could not be listed.
    pub remark: String,
    pub changes: Vec<NameChange>,
    pub problems: Vec<Problem>,
    /// The records of the owners in `adopt.owners` that no binding wants. Nothing updates them after a migration.
    pub unwanted: Vec<UnwantedRecords>,
}

#[derive(Serialize)]
pub struct UnwantedRecords {
    pub name: String,
    pub owner: String,
    pub records: Vec<String>,
}

#[derive(Serialize)]
pub struct NameChange {
    pub action: Verb,
    pub name: String,
    pub remove: Vec<String>,
    pub add: Vec<String>,
}

#[derive(Serialize)]
pub struct Problem {
    pub name: String,
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    fn new(name: &str, ProviderError { reason, message }: ProviderError) -> Self {
        Self { name: name.into(), reason: reason.into(), message }
    }

    fn in_binding(binding: &ObjectKey, name: &str, error: &ProviderError) -> Self {
        Self::new(name, ProviderError::new(error.reason, format!("In DnsBinding {binding}: {}", error.message)))
    }
}

/// The cluster, as the operator would see it.
pub struct Snapshot {
    model: Model,
    /// The owner ID of each provider, by its name.
    owners: BTreeMap<Arc<str>, Result<String, ProviderError>>,
}

impl Snapshot {
    /// Reads the cluster. Waits indefinitely while that fails, so the caller must set a deadline.
    pub async fn take(cache_factory: &CacheFactory) -> Self {
        let live = LiveSettings::start(cache_factory, Settings::default()).await;
        let settings = live.current.borrow().clone();
        // The operator's flags are visible from here only through the MoorlineConfig's `status.effective`.
        let effective = live.configs.get(&config_key()).and_then(|config| config.status.effective.clone());
        let operator_settings =
            effective.map_or_else(|| Settings::clone(&settings), |effective| settings.overlaid(&effective));
        let (owner, zone, limits) =
            (operator_settings.dns.owner_id.clone(), operator_settings.dns.zone.clone(), operator_settings.dns.limits);
        let is_default = settings.dns.owner_id_is_default && owner == settings.dns.owner_id;
        let mut collector =
            InputCollector::start(cache_factory, tokio::sync::watch::channel(Arc::new(operator_settings)).1, false)
                .await;
        let (mut model, inputs) = (Model::default(), collector.take().await);
        let owner_of = |object: &Arc<view::DnsProvider>| {
            (object.meta.key.name.clone(), owner_id::in_use(&owner, is_default, Some(object)))
        };
        let owners = inputs.providers.values().flatten().map(owner_of).collect();
        model.apply(Inputs { now: Timestamp::now(), default_zone: Some(zone), limits: Some(limits), ..inputs });
        Self { model, owners }
    }

    pub async fn preview(&self, cluster: &Cluster, cache_factory: &CacheFactory) -> Preview {
        let previews = self.model.providers.iter().map(async |provider| {
            let (name, dry_run) = (provider.name.to_string(), provider.spec.dry_run);
            let mut preview =
                ProviderPreview { name, r#type: model::type_name(&provider.spec), dry_run, ..Default::default() };
            let keeps_records = provider.deleting && provider.spec.deletion_policy == DeletionPolicy::Retain;
            if provider.is_builtin() {
                preview.changes = self.builtin_changes(provider);
            } else if !keeps_records {
                let outcome = self.preview_external(provider, cluster, cache_factory, &mut preview).await;
                preview.error = outcome.err().map(|error| error.message);
            }
            preview
        });
        Preview { version: 1, providers: futures::future::join_all(previews).await, problems: self.binding_problems() }
    }

    fn binding_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (key, binding) in &self.model.bindings {
            if let Some(error) = &binding.rejection {
                let first_name = binding.object.readable_spec().and_then(|spec| spec.names.first());
                problems.push(Problem::in_binding(key, first_name.map_or("", String::as_str), error));
            }
            for group in binding.name_groups() {
                problems.extend(group.problems.iter().map(|(name, error)| Problem::in_binding(key, name, error)));
                for record in &group.keys {
                    problems.extend(
                        self.model.conflict(key, record).map(|error| Problem::in_binding(key, &record.name, &error)),
                    );
                }
            }
        }
        problems
    }

    /// The built-in server serves straight from the model, so it has pending changes only in dry run.
    fn builtin_changes(&self, provider: &model::ProviderConfig) -> Vec<NameChange> {
        if !provider.spec.dry_run {
            return Vec::new();
        }
        let names = self.model.candidates.at_provider(&provider.name);
        let wanted: BTreeMap<_, _> =
            names.filter_map(|(name, candidates)| Some((name, candidates.desired.as_ref()?))).collect();
        let changes = wanted.into_iter().map(|(name, model::DesiredRecords { records, .. })| {
            let lines =
                records.values.iter().map(|value| format!("{name} {} {} {value}", records.ttl, value.type_().as_str()));
            NameChange { action: Verb::Create, name: name.to_string(), remove: Vec::new(), add: lines.collect() }
        });
        changes.filter(|change| !change.add.is_empty()).collect()
    }

    async fn preview_external(
        &self,
        provider: &Arc<model::ProviderConfig>,
        cluster: &Cluster,
        cache_factory: &CacheFactory,
        preview: &mut ProviderPreview,
    ) -> Result<(), ProviderError> {
        provider.check_usable()?;
        let mut secrets = Secrets { namespace: cluster.namespace.clone(), found: BTreeMap::new() };
        for name in secret_names(&provider.spec) {
            let secret = cluster.get(&kind::SECRET, &cluster.own_key(name)).await;
            if let Some(secret) = secret.map_err(|error| Error::from(error).into_fault())? {
                secrets.found.insert(name.clone(), secret);
            }
        }
        let owner = &self.owners.get(&provider.name).cloned().transpose()?.unwrap_or_default();
        let any = AnyProvider::new(Setup { provider, owner, secrets, cache_factory, writer: None }).await?;
        with_provider!(any, |any| self.compare(&provider.name, Session::new(any), preview).await)
            .map_err(Error::into_fault)
    }

    /// Reads the provider, and plans every name that is desired or that Moorline owns there.
    async fn compare<P: Provider>(
        &self,
        provider: &Arc<str>,
        mut session: Session<P>,
        preview: &mut ProviderPreview,
    ) -> Result<(), Error> {
        session.provider.check().await?;
        let wanted: Vec<Name> = self.model.candidates.at_provider(provider).map(|(name, _)| name.clone()).collect();
        let listing = session.provider.list(&wanted).await?;
        let names: BTreeSet<_> = listing.held.keys().cloned().chain(wanted).collect();
        session.known.end_read(listing.held);
        for name in names {
            let wanted = self.model.desired_for_sync(&RecordKey { provider: provider.clone(), name: name.clone() });
            match session.plan(&name, wanted.as_ref()).await {
                Ok(None) => {}
                Ok(Some(change)) => {
                    let [old, new] = [&change.old, &change.new].map(|held| P::describe(&name, held));
                    let (remove, add) = (difference(&old, &new), difference(&new, &old));
                    preview.changes.push(NameChange { action: change.verb, name: name.to_string(), remove, add });
                }
                Err(Error::Rejected(error)) => preview.problems.push(Problem::new(&name, error)),
                Err(down) => return Err(down),
            }
        }
        preview.remark = listing.remark;
        preview.unwanted = self.unwanted(provider, listing.adoptable);
        Ok(())
    }

    fn unwanted(&self, provider: &Arc<str>, mut adoptable: Vec<AdoptableSet>) -> Vec<UnwantedRecords> {
        adoptable.sort_by(|a, b| (&a.set.name, a.set.type_).cmp(&(&b.set.name, b.set.type_)));
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for AdoptableSet { owner, set } in adoptable {
            let Ok(name) = Name::parse(&set.name) else { continue };
            let desired = self.model.desired(&RecordKey::new(provider, &name));
            if !desired.is_some_and(|desired| Wanted::new(&name, desired).replaces(set.type_)) {
                by_name.entry((name.to_string(), owner)).or_default().extend(set.describe());
            }
        }
        by_name.into_iter().map(|((name, owner), records)| UnwantedRecords { name, owner, records }).collect()
    }
}

fn difference(lines: &[String], excluded: &[String]) -> Vec<String> {
    lines.iter().filter(|line| !excluded.contains(line)).cloned().collect()
}
