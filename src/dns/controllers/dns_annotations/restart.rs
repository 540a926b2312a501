//! Starts the controller with the caches that the current [`Rules`] need, and restarts it when they change.

use std::collections::BTreeMap;

use super::DnsAnnotationsReconciler;
use crate::{
    api::AnnotationStyle,
    controller::{self, writer::Writer},
    dns::{
        budget::BudgetedCache,
        context::Context,
        sources::{
            KeptMetadata, Rules, gateway,
            parent::{Parent, ParentKind},
        },
    },
    k8s::{
        cache::{Cache, Scope},
        kind, view,
    },
    settings::config_key,
};

pub async fn run(context: &Context, writer: &Writer) {
    let operator = &context.operator;
    let mut settings = operator.settings.clone();
    let mut providers_changed = context.providers_changed.subscribe();
    let configs = operator.cache_factory.cache(Scope::one(&kind::MOORLINE_CONFIG, &config_key()));
    let (sender, mut config_changed) = tokio::sync::watch::channel(());
    let _subscription = configs.subscribe(move |_| sender.send_replace(()));
    // The caches outlive a restart, so that a kind that is still needed is not listed again.
    let (mut parents, mut kept) = (BTreeMap::new(), KeptMetadata::default());
    loop {
        let rules = current_rules(context, &configs);
        let keeps_the_same = std::mem::replace(&mut kept, rules.kept_metadata()) == kept;
        parents.retain(|kind, _| {
            rules.reads(*kind) && (keeps_the_same || matches!(kind, ParentKind::Pod | ParentKind::Node))
        });
        for kind in ParentKind::ALL.into_iter().filter(|kind| rules.reads(*kind)) {
            parents.entry(kind).or_insert_with(|| {
                let kept = kept.clone();
                BudgetedCache::new(&operator.cache_factory, kind.scope(), &settings, move |json| {
                    kind.decode(json, &kept)
                })
            });
        }
        let rules_changed = async {
            while current_rules(context, &configs) == rules {
                tokio::select! {
                    Ok(()) = settings.changed() => {}
                    _ = providers_changed.changed() => {}
                    _ = config_changed.changed() => {}
                }
            }
        };
        tokio::select! {
            () = run_with_rules(context, writer, &rules, &parents) => {}
            () = rules_changed => {}
        }
    }
}

async fn run_with_rules(
    context: &Context,
    writer: &Writer,
    rules: &Rules,
    parents: &BTreeMap<ParentKind, BudgetedCache<Parent>>,
) {
    let needs_nodes = rules.styles.contains(&AnnotationStyle::ExternalDns);
    let nodes = needs_nodes.then(|| context.operator.cache_factory.cache(Scope::all(&kind::NODE)));
    if let Some(nodes) = &nodes {
        nodes.synced().await;
    }
    let factory = &context.operator.cache_factory;
    let namespaces = rules.filters().next().map(|_| factory.cache(Scope::all(&kind::NAMESPACE)));
    if let Some(namespaces) = &namespaces {
        namespaces.synced().await;
    }
    let budgeted_gateways = parents.keys().any(|kind| kind.is_route()).then(|| {
        let decode = |json: &str| serde_json::from_str(json).map(Some);
        BudgetedCache::new(factory, Scope::all(&gateway::KIND).optional(), &context.operator.settings, decode)
    });
    let gateways = budgeted_gateways.as_ref().map(|budgeted| budgeted.cache.clone());
    if let Some(gateways) = &gateways {
        gateways.synced().await;
    }
    // A parent that is not in its cache yet would lose its children.
    for budgeted in parents.values() {
        budgeted.cache.synced().await;
    }
    let (children, nodes_with_external_ip) = Default::default();
    let reconciler = DnsAnnotationsReconciler {
        context,
        writer,
        rules,
        parents,
        nodes,
        namespaces,
        gateways,
        children,
        nodes_with_external_ip,
    };
    controller::run(&reconciler, &context.operator.metrics).await;
}

fn current_rules(context: &Context, configs: &Cache<view::MoorlineConfig>) -> Rules {
    let styles = context.operator.settings.borrow().dns.annotations.clone();
    let config = configs.get(&config_key());
    let configured = config.as_ref().and_then(|config| config.spec.as_ref().ok()?.dns.as_ref()?.annotations.as_ref());
    // The settings follow the config a moment later, so the config counts only once both say the same.
    let styles_are_configured = configured == Some(&styles);
    Rules::new(styles, styles_are_configured, context.state.lock().model.providers.iter())
}
