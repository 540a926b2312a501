//! One hosted zone in Amazon Route 53.

mod credentials;
mod xml;

use bytes::Bytes;
use credentials::Signer;
use http::{Method, Request, StatusCode, header};
use serde::de::DeserializeOwned;

use super::{
    Change, Error, Planned, Provider, Setup, Survey,
    http::{HttpClient, TlsFiles, base_url, excerpt},
    invalid,
    registry::{Held, Listing, Ownership, marker},
};
use crate::{
    api::{Route53Provider, reasons::dns::DnsReason},
    controller::queue::backoff,
    dns::{model::DesiredRecords, name, name::Name, records::ProviderError},
    k8s::error::ErrorClass,
    util::jitter::jittered,
};

const THROTTLED_ATTEMPTS: u32 = 6;
const PAGE_SETS: &str = "300";
/// More than one name usually has.
const ONE_NAME_SETS: &str = "10";

#[derive(Clone)]
pub struct Route53 {
    http: HttpClient,
    signer: Signer,
    signing_region: &'static str,
    id: String,
    url: String,
    zones: Vec<Name>,
    ownership: Ownership,
}

/// Route 53 is global within a partition. Returns the partition's endpoint, and the region to sign for.
fn partition(region: &str) -> (&'static str, &'static str) {
    match region.trim().to_ascii_lowercase() {
        region if region.starts_with("cn-") => ("route53.amazonaws.com.cn", "cn-northwest-1"),
        region if region.starts_with("us-gov-") => ("route53.us-gov.amazonaws.com", "us-gov-west-1"),
        _ => ("route53.amazonaws.com", "us-east-1"),
    }
}

impl Route53 {
    pub async fn new(spec: &Route53Provider, setup: &Setup<'_>) -> Result<Self, ProviderError> {
        let id =
            spec.hosted_zone_id.trim().trim_start_matches('/').trim_start_matches("hostedzone/").to_ascii_uppercase();
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(invalid(format!("{id:?} is not a hosted zone's ID. Write it like Z0123456789ABC.")));
        }
        let (amazon, signing_region) = partition(&spec.region);
        let endpoint = base_url(if spec.endpoint.trim().is_empty() { amazon } else { &spec.endpoint }, "https", None)?;
        let (http, url) = (HttpClient::new(&TlsFiles::default())?, format!("{endpoint}/2013-04-01/hostedzone/{id}"));
        let (signer, zones) = (Signer::new(spec, &setup.secrets, &http).await?, setup.provider.zones.clone());
        Ok(Self { http, signer, signing_region, id, url, zones, ownership: Ownership::new(setup) })
    }

    async fn call(&mut self, method: Method, path: &str, body: Bytes) -> Result<Bytes, Error> {
        for attempt in 0..THROTTLED_ATTEMPTS {
            let request = Request::builder().method(&method).uri(format!("{}{path}", self.url));
            let request = request.header(header::CONTENT_TYPE, "application/xml").body(body.clone());
            let mut request = request.map_err(|error| Error::rejected(error.to_string()))?;
            self.signer.sign(&mut request, self.signing_region).await?;
            let (head, answer) = self.http.send(request).await?.into_parts();
            if head.status.is_success() {
                return Ok(answer);
            }
            let refusal: xml::Refusal = quick_xml::de::from_reader(&*answer).unwrap_or_default();
            if !matches!(&*refusal.error.code, "Throttling" | "ThrottlingException" | "PriorRequestNotComplete") {
                return Err(self.explain(&method, head.status, refusal));
            }
            tokio::time::sleep(jittered(backoff(ErrorClass::Transient, attempt))).await;
        }
        Err(Error::down(
            DnsReason::Throttled,
            "Route 53 is throttling this account. It catches up when the other callers ease off.",
        ))
    }

    fn explain(&mut self, method: &Method, status: StatusCode, refusal: xml::Refusal) -> Error {
        let xml::Cause { code, message } = refusal.error;
        let said = excerpt([message, refusal.messages.message.join(" ")].concat().as_bytes());
        let is_clock =
            ["expired", "not yet current"].iter().any(|words| said.starts_with(&format!("Signature {words}")));
        match (&*code, status.as_u16()) {
            _ if is_clock || code == "RequestTimeTooSkewed" || code == "RequestExpired" => {
                Error::down(DnsReason::ClockSkew, "The operator's clock is too far from AWS's. Set it, as with NTP.")
            }
            ("AccessDenied", _) if method == Method::POST => {
                Error::rejected("AWS denies this change. Allow route53:ChangeResourceRecordSets for the name.")
            }
            (_, 401 | 403) => {
                self.signer.doubt();
                let cure = "Check the key, and that it may call GetHostedZone and ListResourceRecordSets.";
                Error::down(DnsReason::Unauthorized, format!("AWS refuses the credentials ({code}). {cure}"))
            }
            (_, 404) => {
                Error::down(DnsReason::ZoneRefused, format!("There is no hosted zone {}. Mend hostedZoneID.", self.id))
            }
            (_, 400) => Error::rejected(format!("Route 53 refuses the change: {said}")),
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

    /// Reads the sets at one name, or all.
    async fn read_sets(&mut self, only: Option<&str>, listing: &mut Listing) -> Result<(), Error> {
        let mut start = [only.map(xml::escaped_name), None, None];
        loop {
            let pairs = ["name", "type", "identifier"].into_iter().zip(&start);
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(pairs.filter_map(|(key, value)| Some((key, value.as_ref()?))))
                .append_pair("maxitems", if only.is_some() { ONE_NAME_SETS } else { PAGE_SETS })
                .finish();
            let page: xml::Page = self.fetch(&format!("/rrset?{}", query.replace('+', "%20"))).await?;
            page.read(only, listing);
            let next = [page.next_record_name, page.next_record_type, page.next_record_identifier];
            if !page.is_truncated
                || only.is_some_and(|only| next[0].as_deref().map(xml::plain_name).as_deref() != Some(only))
            {
                return Ok(());
            }
            if next[0].is_none() || std::mem::replace(&mut start, next) == start {
                return Err(Error::down(
                    DnsReason::Unreachable,
                    "The list of records never ends. Check route53.endpoint.",
                ));
            }
        }
    }
}

impl Provider for Route53 {
    type Held = Held;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        let apex = xml::plain_name(&self.fetch::<xml::ZoneAnswer>("").await?.hosted_zone.name);
        match self.zones.iter().find(|zone| !zone.is_in(&apex)) {
            Some(zone) => Err(Error::down(
                DnsReason::ZoneRefused,
                format!(
                    "The hosted zone {} is {apex}, which does not hold {zone}. Mend zones or hostedZoneID.",
                    self.id
                ),
            )),
            None => Ok(()),
        }
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Survey<Held>, Error> {
        let mut listing = Listing::default();
        self.read_sets(None, &mut listing).await?;
        Ok(Survey { held: self.ownership.surveyed(wanted.iter(), &listing), remark: String::new() })
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        let (mut listing, place) = (Listing::default(), marker::place(name));
        if place.len() <= name::MAX_BYTES {
            self.read_sets(Some(name), &mut listing).await?;
            self.read_sets(Some(&place), &mut listing).await?;
        }
        for place in self.ownership.other_places(name, &self.ownership.held(name, &listing)) {
            if self.zones.iter().any(|zone| name::is_in(&place, zone)) {
                self.read_sets(Some(&place), &mut listing).await?;
            }
        }
        Ok(self.ownership.held(name, &listing))
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        self.ownership.plan(name, held, wanted)
    }

    fn describe(_: &Name, held: &Held) -> Vec<String> {
        held.describe()
    }

    fn load(change: &Change<Held>) -> f64 {
        xml::load(change)
    }

    async fn apply(&mut self, changes: &[Change<Held>]) -> Result<(), Error> {
        self.call(Method::POST, "/rrset/", xml::change_request(changes).into()).await.map(drop)
    }
}
