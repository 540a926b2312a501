//! How the SDK's failures are reported. `tests/cluster/dns/route53.rs` tests the provider against an emulator.

use aws_credential_types::Credentials;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{config::is_usable, *};

/// The error of a read from a server that gives this response, or that hangs up if the response is empty.
async fn error_after(status: &str, body: &str) -> ProviderError {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = Config {
        zone_id: "Z1".into(),
        endpoint: Some(format!("http://{}", listener.local_addr().unwrap())),
        region: "us-east-1".into(),
        sts_region: String::new(),
        credentials: Some(Credentials::new("id", "key", None, None, "test")),
    };
    let client = client::connect(&config, HttpClient::new(&TlsFiles::default()).unwrap()).await;
    let serve = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            request.push(stream.read_u8().await.unwrap());
        }
        if !status.is_empty() {
            let response = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    };
    let (result, ()) = tokio::join!(client.list_resource_record_sets().hosted_zone_id("Z1").send(), serve);
    error::explain(&result.unwrap_err(), Call::Read, "Z1").into_fault()
}

#[tokio::test]
async fn each_failure_names_its_cause() {
    let coded =
        |code| format!("<ErrorResponse><Error><Code>{code}</Code><Message>No.</Message></Error></ErrorResponse>");
    let listed = "<InvalidChangeBatch><Messages><Message>It exists.</Message></Messages></InvalidChangeBatch>";
    for (status, body, reason, text) in [
        ("", "", DnsReason::Unreachable, "cannot be reached"),
        ("200 OK", "<html>Sign in</html>", DnsReason::Unreachable, "not Route 53's"),
        ("302 Found", "", DnsReason::Unreachable, "answers 302"),
        ("400 Bad Request", listed, DnsReason::ProviderError, "the change: It exists."),
        ("400 Bad Request", &coded("InvalidInput"), DnsReason::ProviderError, "the change: No."),
        ("403 Forbidden", &coded("AccessDenied"), DnsReason::Unauthorized, "(AccessDenied)"),
        ("404 Not Found", &coded("NoSuchHostedZone"), DnsReason::ZoneRefused, "no hosted zone Z1"),
    ] {
        let error = error_after(status, body).await;
        assert!(error.reason == reason && error.message.contains(text), "{status} {body}: {error:?}");
    }
}

#[test]
fn credentials_must_fit_into_a_header() {
    for (id, token, expected) in [("AKID", "a/b+c=", true), ("AK\nID", "", false), ("AKID", "a\u{7f}", false)] {
        assert_eq!(is_usable(&Credentials::new(id, "key", Some(token.into()), None, "test")), expected, "{id:?}");
    }
}

#[test]
fn each_partition_has_its_signing_region() {
    for (region, expected) in [
        ("eu-west-1", "us-east-1"),
        ("cn-north-1", "cn-northwest-1"),
        ("eusc-de-east-1", "eusc-de-east-1"),
        ("us-iso-west-1", "us-iso-east-1"),
        ("us-isob-east-1", "us-isob-east-1"),
    ] {
        assert_eq!(config::signing_region(region), expected);
    }
}
