//! Makes the MoorlineConfig if it is missing, and reports in its status what is in force.

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{MoorlineConfig, MoorlineConfigSpec, MoorlineConfigStatus},
    runtime::{
        Operator,
        conditions::{self, READY},
        key::ObjectKey,
        queue::{Outcome, Queue},
        settings::{LiveSettings, config_key},
        writer::Writer,
    },
};

pub async fn run(operator: Operator, live: LiveSettings) {
    let (operator, live) = (&operator, &live);
    let term = |writer: Writer| async move {
        let queue = Queue::new("config", &operator.metrics);
        queue.add(config_key());
        let _subscription = live.configs.subscribe({
            let queue = queue.clone();
            move |change| queue.add(change.key.clone())
        });
        queue.run(1, |key| reconcile(live, &writer, key)).await;
    };
    operator.leadership.each_term(term).await;
}

async fn reconcile(live: &LiveSettings, writer: &Writer, key: ObjectKey) -> Outcome {
    let Some(config) = live.configs.get(&key) else {
        writer.create(&live.configs, &key, &MoorlineConfig::new(&key.name, MoorlineConfigSpec::default())).await?;
        return Ok(None);
    };
    let (settings, ready) = live.judge(&config);
    let generation = config.meta.generation;
    let status = MoorlineConfigStatus {
        observed_generation: Some(generation),
        effective: Some(settings.to_spec()),
        conditions: conditions::build(&config.status.conditions, generation, Timestamp::now(), [(READY, ready)]),
    };
    writer.set_status(&live.configs, &config, status).await?;
    Ok(None)
}
