//! What the operator would change at each provider, worked out with its own code and no write.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    inputs::InputCollector,
    model,
    model::{Inputs, Model, RecordKey},
    name::Name,
    owner_id, providers as provider,
    providers::{Any, Error, Provider, Secrets, Session, Setup, Verb, with_provider},
    records::ProviderError,
};
use crate::{
    api::DeletionPolicy,
    k8s::{cache::CacheFactory, cluster::Cluster, kind, view},
    settings::{LiveSettings, Settings, config_key},
};

/// The output of `moorline plan -o json`.
#[derive(Serialize)]
pub struct Preview {
    pub version: u32,
    pub providers: Vec<ProviderPreview>,
    /// Names that reach no provider.
    pub problems: Vec<Problem>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProviderPreview {
    pub name: String,
    pub r#type: &'static str,
    pub dry_run: bool,
    /// Why it could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remark: String,
    pub changes: Vec<NameChange>,
    pub problems: Vec<Problem>,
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
}

/// The cluster, as the operator would see it.
pub struct Snapshot {
    model: Model,
    /// By provider.
    owners: BTreeMap<Arc<str>, Result<String, ProviderError>>,
}

impl Snapshot {
    /// Waits for as long as the cluster cannot be read.
    pub async fn take(cache_factory: &CacheFactory) -> Self {
        let live = LiveSettings::start(cache_factory, Settings::default()).await;
        let settings = live.current.borrow().clone();
        // Only the status tells what the operator's flags say.
        let effective = live.configs.get(&config_key()).and_then(|config| config.status.effective.clone());
        let in_force = effective.map_or_else(|| Settings::clone(&settings), |effective| settings.overlaid(&effective));
        let (owner, zone, limits) = (in_force.dns.owner_id.clone(), in_force.dns.zone.clone(), in_force.dns.limits);
        let is_default = settings.dns.owner_id_is_default && owner == settings.dns.owner_id;
        let mut gatherer =
            InputCollector::start(cache_factory, tokio::sync::watch::channel(Arc::new(in_force)).1, false).await;
        let (mut model, inputs) = (Model::default(), gatherer.take().await);
        let owner_of = |object: &Arc<view::DnsProvider>| {
            (object.meta.key.name.clone(), owner_id::in_use(&owner, is_default, Some(object)))
        };
        let owners = inputs.providers.values().flatten().map(owner_of).collect();
        model.apply(Inputs { now: Timestamp::now(), default_zone: Some(zone), limits: Some(limits), ..inputs });
        Self { model, owners }
    }

    pub async fn preview(&self, cluster: &Cluster, cache_factory: &CacheFactory) -> Preview {
        let providers = self.model.providers.iter().map(async |provider| {
            let (name, dry_run) = (provider.name.to_string(), provider.spec.dry_run);
            let mut preview =
                ProviderPreview { name, r#type: model::type_name(&provider.spec), dry_run, ..Default::default() };
            if provider.is_builtin() {
                preview.changes = self.unserved(provider);
            } else if !(provider.deleting && provider.spec.deletion_policy == DeletionPolicy::Retain) {
                let outcome = self.outside(provider, cluster, cache_factory, &mut preview).await;
                preview.error = outcome.err().map(|fault| fault.message);
            }
            preview
        });
        let providers = futures::future::join_all(providers).await;
        let mut problems = Vec::new();
        for (key, binding) in &self.model.bindings {
            problems.extend(binding.rejection.iter().map(|fault| {
                let name = binding.object.readable_spec().and_then(|spec| spec.names.first());
                let message = format!("In DnsBinding {key}: {}", fault.message);
                Problem::new(name.map_or("", String::as_str), ProviderError::new(fault.reason, message))
            }));
            for part in binding.name_groups() {
                let lost =
                    part.keys.iter().filter_map(|slot| Some((slot.name.to_string(), self.model.conflict(key, slot)?)));
                problems.extend(part.problems.iter().cloned().chain(lost).map(|(name, fault)| {
                    Problem::new(
                        &name,
                        ProviderError { message: format!("In DnsBinding {key}: {}", fault.message), ..fault },
                    )
                }));
            }
        }
        Preview { version: 1, providers, problems }
    }

    /// The built-in server always says what is wanted, unless it is in dry run.
    fn unserved(&self, provider: &model::Provider) -> Vec<NameChange> {
        let claims = self.model.candidates.at_provider(&provider.name).filter(|_| provider.spec.dry_run);
        let wanted: BTreeMap<_, _> =
            claims.filter_map(|(name, contest)| Some((name, contest.desired.as_ref()?))).collect();
        let changes = wanted.into_iter().map(|(name, model::DesiredRecords { records, .. })| {
            let lines =
                records.values.iter().map(|value| format!("{name} {} {} {value}", records.ttl, value.type_().as_str()));
            NameChange { action: Verb::Create, name: name.to_string(), remove: Vec::new(), add: lines.collect() }
        });
        changes.filter(|change| !change.add.is_empty()).collect()
    }

    async fn outside(
        &self,
        provider: &Arc<model::Provider>,
        cluster: &Cluster,
        cache_factory: &CacheFactory,
        preview: &mut ProviderPreview,
    ) -> Result<(), ProviderError> {
        provider.check_usable()?;
        let mut secrets = Secrets { namespace: cluster.namespace.clone(), found: BTreeMap::new() };
        for name in provider::secret_names(&provider.spec) {
            let secret = cluster.get(&kind::SECRET, &cluster.own_key(name)).await;
            secrets.found.extend(secret.map_err(|error| Error::from(error).into_fault())?.map(|s| (name.clone(), s)));
        }
        let owner = &self.owners.get(&provider.name).cloned().transpose()?.unwrap_or_default();
        let any = Any::new(Setup { provider, owner, secrets, cache_factory, writer: None }).await?;
        with_provider!(any, |any| self.compare(&provider.name, Session::new(any), preview).await)
            .map_err(Error::into_fault)
    }

    async fn compare<P: Provider>(
        &self,
        provider: &Arc<str>,
        mut session: Session<P>,
        preview: &mut ProviderPreview,
    ) -> Result<(), Error> {
        session.provider.check().await?;
        let wanted: Vec<Name> = self.model.candidates.at_provider(provider).map(|(name, _)| name.clone()).collect();
        let survey = session.provider.list(&wanted).await?;
        let names: BTreeSet<_> = survey.held.keys().cloned().chain(wanted).collect();
        session.known.end_read(survey.held);
        for name in names {
            let wanted = self.model.desired_for_sync(&RecordKey { provider: provider.clone(), name: name.clone() });
            match session.plan(&name, wanted.as_ref()).await {
                Ok(None) => {}
                Ok(Some(change)) => {
                    let [old, new] = [&change.old, &change.new].map(|held| P::describe(&name, held));
                    let only = |here: &[String], there: &[String]| {
                        here.iter().filter(|l| !there.contains(l)).cloned().collect()
                    };
                    let (remove, add) = (only(&old, &new), only(&new, &old));
                    preview.changes.push(NameChange { action: change.verb, name: name.to_string(), remove, add });
                }
                Err(Error::Rejected(fault)) => preview.problems.push(Problem::new(&name, fault)),
                Err(down) => return Err(down),
            }
        }
        preview.remark = survey.remark;
        Ok(())
    }
}
