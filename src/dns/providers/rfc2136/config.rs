//! Parses `spec.rfc2136` and its Secret.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use hickory_proto::rr::{TSigner, rdata::tsig::TsigAlgorithm};

use super::records::wire_name;
use crate::{
    api::{Rfc2136Provider, Tsig},
    dns::{
        address::ServerAddress,
        name,
        providers::{Secrets, Settings, invalid},
        records::ProviderError,
    },
};

/// How many seconds the operator's clock and the server's may differ. TSIG calls this the fudge.
pub const MAX_CLOCK_SKEW: u16 = 300;

impl Settings for Rfc2136Provider {
    fn type_name(&self) -> &'static str {
        "rfc2136"
    }

    fn secret_names(&self) -> Vec<&String> {
        self.tsig.iter().map(|tsig| &tsig.secret_ref.name).collect()
    }

    fn has_conditional_writes(&self) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Config {
    pub server: ServerAddress,
    /// `None` if messages are not signed.
    pub signer: Option<TSigner>,
}

impl Config {
    pub fn parse(spec: &Rfc2136Provider, secrets: &Secrets) -> Result<Self, ProviderError> {
        Ok(Self {
            server: ServerAddress::parse(&spec.server).map_err(invalid)?,
            signer: spec.tsig.as_ref().map(|tsig| signer(tsig, secrets)).transpose()?,
        })
    }
}

fn signer(tsig: &Tsig, secrets: &Secrets) -> Result<TSigner, ProviderError> {
    let algorithm = match name::normalized(&tsig.algorithm).unwrap_or_default().replace(['-', '_'], "").as_str() {
        "hmacsha256" | "sha256" => TsigAlgorithm::HmacSha256,
        "hmacsha384" | "sha384" => TsigAlgorithm::HmacSha384,
        "hmacsha512" | "sha512" => TsigAlgorithm::HmacSha512,
        _ => {
            let remedy = "Create a key with hmac-sha256, hmac-sha384 or hmac-sha512.";
            return Err(invalid(format!("The TSIG algorithm {:?} is not supported. {remedy}", tsig.algorithm)));
        }
    };
    // Users paste the secret from the server's configuration, often with its quotes.
    let mut encoded = secrets.value(&tsig.secret_ref)?.to_vec();
    encoded.retain(|byte| !byte.is_ascii_whitespace() && !b"\"=".contains(byte));
    let key = STANDARD_NO_PAD.decode(encoded).map_err(|_| {
        invalid("The TSIG secret is not base64. Store only the secret, as the server's own configuration has it.")
    })?;
    let key_name = name::normalized(&tsig.key_name).ok().and_then(|name| wire_name(&name).ok());
    let key_name = key_name.ok_or_else(|| invalid("tsig.keyName is not a DNS name. Fix it."))?;
    TSigner::new(key, algorithm, key_name, MAX_CLOCK_SKEW).map_err(|error| invalid(error.to_string()))
}
