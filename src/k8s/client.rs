//! Builds the client for the API server. kube's own builder cannot take our [`Dialer`] or a version 1 certificate.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderValue, Request,
    header::{AUTHORIZATION, USER_AGENT},
};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    client::{AuthError, Body, ConfigExt},
    config::AuthInfo,
};
use rustls::{
    CertificateError, ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tower::ServiceBuilder;

use super::{kubeconfig::InlineSecrets, token_file::TokenFile};
use crate::util::{
    dialer::Dialer,
    error::{Error, causes, root_cause},
    text::clipped,
    tls,
};

const OUR_USER_AGENT: &str = concat!("moorline/", env!("CARGO_PKG_VERSION"));
/// A connection keeps the buffer of its largest response. hyper's default of 400 KiB adds up over dozens of watches.
const MAX_BUFFER_BYTES: usize = 32 << 10;

/// The client never retries by itself, since a retry could send a write long after the leader check.
pub fn build(config: &kube::Config) -> Result<kube::Client, Error> {
    let mut connector = HttpsConnectorBuilder::new().with_tls_config(tls_config(config)?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().map_err(|_| "tls-server-name is neither a host name nor an address")?;
        connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let dialer = Dialer::for_cluster(config);
    let connector = connector.enable_http1().wrap_connector(dialer.clone());
    let http = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http1_max_buf_size(MAX_BUFFER_BYTES)
        .build::<_, Body>(connector);
    let token_file = config.auth_info.token_file.as_ref().filter(|_| config.auth_info.token.is_none());
    let token_file = token_file.map(|path| TokenFile::open(path.into())).transpose()?.map(Arc::new);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(if token_file.is_some() { None } else { config.auth_layer()? })
        .layer(config.extra_headers_layer()?)
        .map_request(move |mut request: Request<Body>| {
            request.headers_mut().extend(token_file.as_ref().map(|file| (AUTHORIZATION, file.header())));
            // The API server takes the name of the default field manager from this header.
            request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static(OUR_USER_AGENT));
            dialer.authorized(request)
        })
        .map_err(Error::from)
        .service(http);
    Ok(kube::Client::new(service, &config.default_namespace))
}

fn tls_config(config: &kube::Config) -> Result<ClientConfig, Error> {
    let login = Login::of(&config.auth_info)?;
    if login.certificate.is_empty() && login.key.is_empty() {
        // A credential plugin may supply a certificate.
        return Ok(config.rustls_client_config()?);
    }
    let chain = CertificateDer::pem_slice_iter(&login.certificate).flatten().collect();
    let key = PrivateKeyDer::from_pem_slice(&login.key).map_err(|_| "client-key is missing, encrypted or not PEM")?;
    let mut anonymous = config.clone();
    anonymous.auth_info = AuthInfo::default();
    let mut tls = anonymous.rustls_client_config()?;
    tls.client_auth_cert_resolver = tls::client_identity(chain, key)?;
    Ok(tls)
}

/// The certificate and key of a kubeconfig's user, in PEM. Each is empty if there is none.
pub struct Login {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Login {
    pub fn of(user: &AuthInfo) -> Result<Self, Error> {
        let key_data = InlineSecrets::of(user).client_key_data;
        let certificate_data = user.client_certificate_data.as_deref();
        Ok(Self {
            certificate: content("client-certificate", certificate_data, user.client_certificate.as_deref())?,
            key: content("client-key", key_data.as_deref(), user.client_key.as_deref())?,
        })
    }
}

fn content(field: &str, inline: Option<&str>, file: Option<&str>) -> Result<Vec<u8>, Error> {
    if let Some(inline) = inline {
        let unwrapped: String = inline.split_whitespace().collect();
        return Ok(BASE64_STANDARD.decode(unwrapped).map_err(|_| format!("{field}-data is not base64"))?);
    }
    let Some(file) = file else { return Ok(Vec::new()) };
    Ok(std::fs::read(file).map_err(|error| format!("cannot read the {field} {file}: {error}"))?)
}

/// Says why a client cannot be built or used, in the terms of a kubeconfig, and without a plugin's output.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let known = causes(error).find_map(|cause| {
        cause.downcast_ref().and_then(explain_login).or_else(|| cause.downcast_ref().and_then(explain_tls))
    });
    known.unwrap_or_else(|| root_cause(error))
}

fn explain_login(error: &AuthError) -> Option<String> {
    Some(match error {
        AuthError::AuthExecStart(cause) => format!("the credential plugin under `exec` cannot be started: {cause}"),
        AuthError::AuthExecRun { cmd, out } => {
            let said = clipped(String::from_utf8_lossy(&out.stderr).trim(), 400);
            format!("the credential plugin {cmd} ended with {}. {said}", out.status).trim_end().into()
        }
        AuthError::AuthExecParse(_) => "the credential plugin under `exec` printed no ExecCredential".into(),
        AuthError::InvalidBearerToken(_) => "the token holds a character that HTTP does not allow".into(),
        _ => return None,
    })
}

fn explain_tls(error: &rustls::Error) -> Option<String> {
    let rustls::Error::InvalidCertificate(problem) = error else { return None };
    Some(match problem {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "the server's certificate is not signed by the kubeconfig's certificate-authority".into()
        }
        CertificateError::Other(cause) => format!(
            "a certificate is of a form that Moorline cannot use ({cause}); the server's must be X.509 version 3 \
             and not itself a CA, and one from a credential plugin must be version 3"
        ),
        problem => format!("the server's certificate is refused: {problem}"),
    })
}
