//! `spec.webhook` needs no Secret. The webhook server has the credentials of the DNS service.

use crate::{api::WebhookProvider, dns::providers::Settings};

impl Settings for WebhookProvider {
    fn type_name(&self) -> &'static str {
        "webhook"
    }

    fn secret_names(&self) -> Vec<&String> {
        Vec::new()
    }
}
