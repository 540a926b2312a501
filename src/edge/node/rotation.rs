//! Renews the node's certificate in place of the kubelet, which then has a local credential that never expires.

use std::{ops::Range, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{Node, upstream::Connectivity};
use crate::{
    api::reasons::edge::EdgeProblemReason::CertificateNotRenewed, controller::queue::backoff, edge::certificate,
    k8s::error::ErrorClass,
};

/// The clock may be set at any time, so the daemon looks again instead of sleeping until the certificate is due.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// With a clock that is far ahead, every new certificate looks due at once.
const PAUSE_AFTER_RENEWAL: Duration = Duration::from_secs(300);

/// The kubelet renews after 70 to 90% of the lifetime. Renewing at half of it lets a node outlast a longer outage.
fn is_due(validity: &Range<i64>, now: i64) -> bool {
    now >= validity.start.midpoint(validity.end)
}

pub async fn run(node: &Node) {
    let report = |cause: Option<String>| {
        let message = cause.map(|cause| format!("The node's certificate is due and has not been renewed: {cause}."));
        node.report.set_problem(CertificateNotRenewed, message);
    };
    let mut failures = 0;
    loop {
        node.upstream.wait_for(Connectivity::Up).await;
        let credential = node.auth.reload().await;
        if !credential.certified_node().is_some_and(|(_, validity)| is_due(&validity, Timestamp::now().as_second())) {
            report(None);
            tokio::time::sleep(CHECK_INTERVAL).await;
            continue;
        }
        let on_pending = |name: &str| report(Some(format!("run `kubectl certificate approve {name}`")));
        let renew = async {
            let file = certificate::file_of(&credential.config)?;
            certificate::renew(&node.upstream.cluster(), &node.name, &file, on_pending).await
        };
        match renew.await {
            Ok(()) => {
                tracing::info!("renewed the node's certificate");
                report(None);
                node.auth.reload().await;
                failures = 0;
                tokio::time::sleep(PAUSE_AFTER_RENEWAL).await;
            }
            Err(error) => {
                report(Some(error.to_string()));
                tokio::time::sleep(backoff(ErrorClass::Permanent, failures)).await;
                failures += 1;
            }
        }
    }
}
