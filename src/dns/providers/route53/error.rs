//! Turns the SDK's errors into reasons and messages for a status.

use std::error::Error as StdError;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_route53::error::{ProvideErrorMetadata, SdkError};

use super::client::NoResponse;
use crate::{
    api::reasons::dns::DnsReason,
    dns::providers::{Error, http::excerpt},
    util::error::{causes, root_cause},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Read,
    Change,
}

pub fn explain<E: ProvideErrorMetadata + StdError + 'static>(error: &SdkError<E>, call: Call, zone_id: &str) -> Error {
    let Some(response) = error.raw_response() else { return explain_unanswered(error) };
    let (code, status) = (error.code().unwrap_or_default(), response.status().as_u16());
    let body = String::from_utf8_lossy(response.body().bytes().unwrap_or_default());
    let cause = excerpt(error.message().map_or_else(|| listed_messages(&body), String::from).as_bytes());
    // AWS reports a signature from the past or the future under the same code as a wrong one.
    let is_clock_skew = matches!(code, "RequestTimeTooSkewed" | "RequestExpired")
        || cause.starts_with("Signature expired")
        || cause.starts_with("Signature not yet current");
    match (code, status) {
        _ if is_clock_skew => {
            Error::down(DnsReason::ClockSkew, "The operator's clock is too far from AWS's. Set it, as with NTP.")
        }
        ("Throttling" | "ThrottlingException" | "PriorRequestNotComplete", _) | (_, 429) => Error::down(
            DnsReason::Throttled,
            "Route 53 is throttling this account. Changes resume when other clients send fewer requests.",
        ),
        ("AccessDenied", _) if call == Call::Change => {
            Error::rejected("AWS denies this change. Allow route53:ChangeResourceRecordSets for the name.")
        }
        (_, 401 | 403) => {
            let remedy = "Check the key, and that it may call GetHostedZone and ListResourceRecordSets.";
            Error::down(DnsReason::Unauthorized, format!("AWS refuses the credentials ({code}). {remedy}"))
        }
        (_, 404) => {
            Error::down(DnsReason::ZoneRefused, format!("There is no hosted zone {zone_id}. Fix hostedZoneID."))
        }
        (_, 400) => Error::rejected(format!("Route 53 refuses the change: {cause}")),
        (_, 200..300) => Error::down(DnsReason::Unreachable, "The answer is not Route 53's. Check route53.endpoint."),
        _ => {
            Error::down(DnsReason::Unreachable, format!("Route 53 answers {status}. Wait, or check route53.endpoint."))
        }
    }
}

fn explain_unanswered(error: &(dyn StdError + 'static)) -> Error {
    for source in causes(error) {
        if source.is::<CredentialsError>() {
            // The cause may differ on each try, so it goes to the log and not to the status.
            tracing::warn!(cause = %root_cause(error), "the default credential chain gave no AWS credentials");
            let message = "The default credential chain gave no AWS credentials. Set route53.credentialsSecretRef, or \
                           give the operator's service account a role. The operator's log has the cause.";
            return Error::down(DnsReason::Unauthorized, message);
        }
        if source.is::<NoResponse>() {
            return Error::down(DnsReason::Unreachable, source.to_string());
        }
    }
    let message = format!("No request can be made ({}). Check route53.region and route53.endpoint.", root_cause(error));
    Error::down(DnsReason::Invalid, message)
}

/// Route 53 may refuse a batch with a bare list of messages, which the SDK does not read.
fn listed_messages(body: &str) -> String {
    let messages = body.split("<Message>").skip(1).filter_map(|rest| Some(rest.split_once("</Message>")?.0));
    messages.collect::<Vec<_>>().join(" ")
}
