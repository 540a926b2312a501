//! The controllers that every operator runs, whichever components are enabled.

mod crd;
mod moorline_config;

use crd::CrdReconciler;
use moorline_config::{MoorlineConfigReconciler, WriteErrors};

use super::EnabledComponents;
use crate::{
    controller::{self, writer::Writer},
    operator::Operator,
    settings::LiveSettings,
};

/// Runs both controllers whenever this replica is the leader.
pub async fn run(operator: Operator, live: LiveSettings, components: EnabledComponents, agent_image: Option<String>) {
    let (operator, live, agent_image, errors) = (&operator, &live, &agent_image, &WriteErrors::default());
    let lead = |writer: Writer| async move {
        let config =
            MoorlineConfigReconciler::new(operator, writer.clone(), live, components, agent_image.clone(), errors);
        let crd = CrdReconciler { operator, writer };
        tokio::join!(controller::run_with_queue(&config, &config.queue), controller::run(&crd, &operator.metrics));
    };
    operator.while_leader(lead).await;
}
