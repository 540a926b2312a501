//! Publishes to one hosted zone in Amazon Route 53.

mod config;
mod credentials;
mod xml;

use bytes::Bytes;
use config::Config;
use credentials::Signer;
use http::{Method, Request, StatusCode, header};
use serde::de::DeserializeOwned;

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup,
    http::{HttpClient, TlsFiles, excerpt},
    registry::{NameRecords, Registry, ZoneData, marker},
};
use crate::{
    api::{Route53Provider, reasons::dns::DnsReason},
    controller::queue::backoff,
    dns::{
        name::{self, Name},
        records::ProviderError,
    },
    k8s::error::ErrorClass,
    util::jitter::jittered,
};

/// How often a request is sent while Route 53 throttles it.
const MAX_ATTEMPTS: u32 = 6;
const SETS_PER_PAGE: &str = "300";
/// The page size for reading one name, which rarely has this many record sets.
const SETS_PER_NAME: &str = "10";

#[derive(Clone)]
pub struct Route53 {
    config: Config,
    http: HttpClient,
    signer: Signer,
    zones: Vec<Name>,
    registry: Registry,
}

impl Route53 {
    pub async fn new(spec: &Route53Provider, setup: &Setup<'_>) -> Result<Self, ProviderError> {
        let config = Config::parse(spec, &setup.secrets)?;
        let http = HttpClient::new(&TlsFiles::default())?;
        let signer = Signer::new(&config, &http).await;
        Ok(Self { config, http, signer, zones: setup.provider.zones.clone(), registry: Registry::new(setup) })
    }

    /// Sends a signed request to a path below the hosted zone, and retries while it is throttled.
    async fn call(&mut self, method: Method, path: &str, body: Bytes) -> Result<Bytes, Error> {
        for attempt in 0..MAX_ATTEMPTS {
            let request = Request::builder().method(&method).uri(format!("{}{path}", self.config.zone_url));
            let request = request.header(header::CONTENT_TYPE, "application/xml").body(body.clone());
            let mut request = request.map_err(|error| Error::rejected(error.to_string()))?;
            self.signer.sign(&mut request, self.config.signing_region).await?;
            let (head, answer) = self.http.send(request).await?.into_parts();
            if head.status.is_success() {
                return Ok(answer);
            }
            let failure: xml::ErrorResponse = quick_xml::de::from_reader(&*answer).unwrap_or_default();
            if !matches!(&*failure.error.code, "Throttling" | "ThrottlingException" | "PriorRequestNotComplete") {
                return Err(self.error_for(&method, head.status, failure));
            }
            tokio::time::sleep(jittered(backoff(ErrorClass::Transient, attempt))).await;
        }
        Err(Error::down(
            DnsReason::Throttled,
            "Route 53 is throttling this account. Changes resume when other clients send fewer requests.",
        ))
    }

    fn error_for(&mut self, method: &Method, status: StatusCode, failure: xml::ErrorResponse) -> Error {
        let xml::ErrorDetail { code, message } = failure.error;
        let cause = excerpt([message, failure.messages.message.join(" ")].concat().as_bytes());
        // AWS reports a signature from the past or the future under the same code as a wrong one.
        let is_clock_skew = matches!(&*code, "RequestTimeTooSkewed" | "RequestExpired")
            || cause.starts_with("Signature expired")
            || cause.starts_with("Signature not yet current");
        match (&*code, status.as_u16()) {
            _ if is_clock_skew => {
                Error::down(DnsReason::ClockSkew, "The operator's clock is too far from AWS's. Set it, as with NTP.")
            }
            ("AccessDenied", _) if method == Method::POST => {
                Error::rejected("AWS denies this change. Allow route53:ChangeResourceRecordSets for the name.")
            }
            (_, 401 | 403) => {
                self.signer.invalidate();
                let remedy = "Check the key, and that it may call GetHostedZone and ListResourceRecordSets.";
                Error::down(DnsReason::Unauthorized, format!("AWS refuses the credentials ({code}). {remedy}"))
            }
            (_, 404) => {
                let message = format!("There is no hosted zone {}. Fix hostedZoneID.", self.config.zone_id);
                Error::down(DnsReason::ZoneRefused, message)
            }
            (_, 400) => Error::rejected(format!("Route 53 refuses the change: {cause}")),
            _ => Error::down(
                DnsReason::Unreachable,
                format!("Route 53 answers {status}. Wait, or check route53.endpoint."),
            ),
        }
    }

    async fn fetch<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, Error> {
        quick_xml::de::from_reader(&*self.call(Method::GET, path, Bytes::new()).await?)
            .map_err(|_| Error::down(DnsReason::Unreachable, "The answer is not Route 53's. Check route53.endpoint."))
    }

    /// Reads the record sets at the name `only`, or all of them, page by page.
    async fn read_sets(&mut self, only: Option<&str>, zone_data: &mut ZoneData) -> Result<(), Error> {
        let mut start = [only.map(xml::escaped_name), None, None];
        loop {
            let pairs = ["name", "type", "identifier"].into_iter().zip(&start);
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(pairs.filter_map(|(key, value)| Some((key, value.as_ref()?))))
                .append_pair("maxitems", if only.is_some() { SETS_PER_NAME } else { SETS_PER_PAGE })
                .finish();
            let page: xml::Page = self.fetch(&format!("/rrset?{}", query.replace('+', "%20"))).await?;
            page.read(only, zone_data);
            let next = [page.next_record_name, page.next_record_type, page.next_record_identifier];
            let is_past_name =
                only.is_some_and(|only| next[0].as_deref().is_none_or(|next| xml::plain_name(next) != only));
            if !page.is_truncated || is_past_name {
                return Ok(());
            }
            if next[0].is_none() || next == start {
                let message = "The list of records never ends. Check route53.endpoint.";
                return Err(Error::down(DnsReason::Unreachable, message));
            }
            start = next;
        }
    }
}

impl Provider for Route53 {
    type Held = NameRecords;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        let apex = xml::plain_name(&self.fetch::<xml::GetHostedZoneResponse>("").await?.hosted_zone.name);
        let Some(zone) = self.zones.iter().find(|zone| !zone.is_in(&apex)) else { return Ok(()) };
        let (id, remedy) = (&self.config.zone_id, "Fix zones or hostedZoneID.");
        let message = format!("The hosted zone {id} is {apex}, which does not contain {zone}. {remedy}");
        Err(Error::down(DnsReason::ZoneRefused, message))
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<NameRecords>, Error> {
        let mut zone_data = ZoneData::default();
        self.read_sets(None, &mut zone_data).await?;
        Ok(Listing { held: self.registry.select(wanted.iter(), &zone_data), remark: String::new() })
    }

    async fn get(&mut self, name: &Name) -> Result<NameRecords, Error> {
        let (mut zone_data, place) = (ZoneData::default(), marker::place(name));
        if place.len() <= name::MAX_BYTES {
            self.read_sets(Some(name), &mut zone_data).await?;
            self.read_sets(Some(&place), &mut zone_data).await?;
        }
        for place in self.registry.external_dns_marker_names(name, &self.registry.held(name, &zone_data)) {
            if self.zones.iter().any(|zone| name::is_in(&place, zone)) {
                self.read_sets(Some(&place), &mut zone_data).await?;
            }
        }
        Ok(self.registry.held(name, &zone_data))
    }

    fn plan(&self, name: &Name, held: &NameRecords, wanted: Option<&DesiredRecords>) -> Planned<NameRecords> {
        self.registry.plan(name, held, wanted)
    }

    fn describe(_: &Name, held: &NameRecords) -> Vec<String> {
        held.describe()
    }

    fn request_share(change: &Change<NameRecords>) -> f64 {
        xml::request_share(change)
    }

    async fn apply(&mut self, changes: &[Change<NameRecords>]) -> Result<(), Error> {
        let body = xml::change_request(changes).map_err(|error| Error::rejected(error.to_string()))?;
        self.call(Method::POST, "/rrset/", body.into()).await.map(drop)
    }
}
