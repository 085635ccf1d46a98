//! HTTP, as the Hub speaks it.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memfit_protocol::hub::Request;
use serde::{Deserialize, Serialize};
use ureq::http::{self, Uri};
use ureq::tls::TlsConfig;

use crate::{Error, Result, lock, network};

pub const CONNECTIONS: usize = 8;
const MOST_REDIRECTS: usize = 8;
const TRIES: u32 = 3;
/// The Hub counts requests in windows of this length.
const LONGEST_WAIT: Duration = Duration::from_mins(5);
/// A mirror may send a request on to it, and the user's token is its own.
const OWN_ORIGIN: &str = "https://huggingface.co";
const MOST_BODY_BYTES: u64 = 256 << 20;
/// What the job's client reads. A file's storage has an `ETag` of its own, which `X-Linked-Etag` overrules.
const HEADERS: &[&str] = &[
    "content-length",
    "content-type",
    "etag",
    "link",
    "x-error-code",
    "x-error-message",
    "x-linked-etag",
    "x-linked-size",
    "x-repo-commit",
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
}

impl Head {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn file_bytes(&self) -> Option<u64> {
        self.header("x-linked-size").or(self.header("content-length"))?.parse().ok()
    }
}

pub struct Client(ureq::Agent);

impl Client {
    pub fn new() -> Self {
        #[allow(
            deprecated,
            reason = "the other provider, with post-quantum key exchange, takes minutes to build"
        )]
        let ciphers = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(network::trusted()).unversioned_rustls_crypto_provider(ciphers);
        let settings = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("memfit/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(CONNECTIONS)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_mins(2)))
            .timeout_recv_body(Some(Duration::from_mins(10)));
        Self(settings.build().into())
    }

    pub fn whole(&self, request: &Request) -> Result<(Head, Vec<u8>)> {
        patiently(|| {
            let (head, mut response, _) = self.follow(request, None)?;
            let body = response.body_mut().with_config().limit(MOST_BODY_BYTES).read_to_vec();
            Ok((head, body.map_err(cut_off)?))
        })
    }

    /// Of a file. Mirrors leave out the size of small ones, which then have to be read.
    pub fn head_with_size(&self, request: &Request) -> Result<Head> {
        let (mut head, _) = self.whole(request)?;
        if head.status == 200 && head.file_bytes().is_none() {
            let (got, body) = self.whole(&with_method(request, "GET"))?;
            if got.status != 200 {
                return Ok(got);
            }
            head.headers.insert("content-length".to_owned(), body.len().to_string());
        }
        Ok(head)
    }

    /// Also gives the request that was answered in the end, or that a file's storage would answer.
    fn follow(
        &self,
        request: &Request,
        range: Option<&Range<u64>>,
    ) -> Result<(Head, http::Response<ureq::Body>, Request)> {
        let (mut request, mut head) = (request.clone(), Head::default());
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(&request, range)?;
            head.status = response.status().as_u16();
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            let location = header("location").filter(|_| response.status().is_redirection());
            for name in HEADERS.iter().filter(|name| location.is_none() || name.starts_with("x-")) {
                head.headers.extend(header(name).map(|value| ((*name).to_owned(), value.to_owned())));
            }
            match location {
                // A file's storage is signed for GET alone, and the Hub has said all there is to know.
                Some(location) if request.method == "HEAD" && head.header("x-linked-size").is_some() => {
                    redirect(&mut request, location);
                    let etag = head.header("x-linked-etag").or(header("etag")).map(str::to_owned);
                    head.headers.extend(etag.map(|etag| ("etag".to_owned(), etag)));
                    return Ok((Head { status: 200, ..head }, response, request));
                }
                Some(location) => redirect(&mut request, location),
                None if head.status == 429 => {
                    return Err(Error::Limited(time_to_wait(header("ratelimit"), header("retry-after"))));
                }
                None if head.status >= 500 => {
                    return Err(Error::Interrupted(Error::Refused(head.status).to_string()));
                }
                None => return Ok((head, response, request)),
            }
        }
        Err(Error::Unusable("the Hub's redirects go round in a circle".to_owned()))
    }

    fn send(&self, request: &Request, range: Option<&Range<u64>>) -> Result<http::Response<ureq::Body>> {
        let mut built = http::Request::builder().method(request.method.as_str()).uri(&request.url);
        for (name, value) in &request.headers {
            built = built.header(name, value);
        }
        if let Some(range) = range {
            built = built.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        match &request.body {
            Some(body) => self.run(built.body(body.as_str())),
            None => self.run(built.body(())),
        }
    }

    fn run(
        &self,
        request: http::Result<http::Request<impl ureq::AsSendBody>>,
    ) -> Result<http::Response<ureq::Body>> {
        let request = request.map_err(|error| Error::Unusable(error.to_string()))?;
        let proxy = network::proxy_for(request.uri());
        let sent = self.0.run(self.0.configure_request(request).proxy(proxy).build());
        sent.map_err(|error| Error::Silent(format!("the Hub could not be reached ({error})")))
    }
}

pub fn with_method(request: &Request, method: &str) -> Request {
    Request { method: method.to_owned(), ..request.clone() }
}

/// `rate_limit` is as in `"resolvers";r=0;t=55`.
fn time_to_wait(rate_limit: Option<&str>, retry_after: Option<&str>) -> Option<Duration> {
    let left = rate_limit.and_then(|it| it.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    Some(Duration::from_secs(left.or(retry_after)?.trim().parse().ok()?).min(LONGEST_WAIT))
}

/// The user's token goes to no other host but the Hub itself.
fn redirect(request: &mut Request, location: &str) {
    let origin = |url: &str| {
        let uri: Uri = url.parse().ok()?;
        Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
    };
    let before = origin(&request.url).unwrap_or_default();
    request.url = if location.starts_with('/') { format!("{before}{location}") } else { location.to_owned() };
    if origin(&request.url).is_none_or(|after| after != before && after != OWN_ORIGIN) {
        request.headers.remove("authorization");
    }
}

fn cut_off(error: impl std::fmt::Display) -> Error {
    Error::Interrupted(format!("the Hub's reply was cut off ({error})"))
}

fn patiently<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    for tried in 1..TRIES {
        let pause = Duration::from_millis(200) * tried * tried;
        match attempt() {
            Err(Error::Silent(_) | Error::Interrupted(_) | Error::Limited(None)) => std::thread::sleep(pause),
            Err(Error::Limited(Some(wait))) => std::thread::sleep(wait + pause),
            result => return result,
        }
    }
    attempt()
}

/// Bytes that can be had in parts.
pub trait Source: Sync {
    fn size(&self) -> u64;

    /// `range` is not empty, and lies within the size.
    fn read(&self, range: Range<u64>) -> Result<Vec<u8>>;
}

pub struct RemoteFile<'a> {
    client: &'a Client,
    request: Request,
    size: u64,
    /// Where the Hub keeps it. Reads go straight there, and count against no rate limit.
    storage: Mutex<Option<Request>>,
}

impl<'a> RemoteFile<'a> {
    pub fn new(client: &'a Client, request: Request, size: u64) -> Self {
        Self { client, request, size, storage: Mutex::default() }
    }

    /// The Hub is asked with no range, since it may sign the address for that range alone.
    fn storage(&self, refused: Option<&Request>) -> Result<Request> {
        let mut known = lock(&self.storage);
        if let Some(storage) = known.as_ref().filter(|it| refused.is_none_or(|refused| refused.url != it.url))
        {
            return Ok(storage.clone());
        }
        let (_, _, found) = self.client.follow(&with_method(&self.request, "HEAD"), None)?;
        Ok(known.insert(with_method(&found, "GET")).clone())
    }

    fn ask(&self, range: &Range<u64>) -> Result<(Head, http::Response<ureq::Body>, Request)> {
        if *range == (0..self.size) {
            return self.client.follow(&self.request, None);
        }
        let storage = self.storage(None)?;
        match self.client.follow(&storage, Some(range))? {
            // Its signature has run out.
            (Head { status: 403, .. }, ..) => self.client.follow(&self.storage(Some(&storage))?, Some(range)),
            answered => Ok(answered),
        }
    }
}

impl Source for RemoteFile<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        patiently(|| {
            let (head, response, _) = self.ask(&range)?;
            let served = response.headers().get("content-range").and_then(|value| value.to_str().ok());
            let is_right = match head.status {
                206 => served.is_some_and(|served| served.starts_with(&format!("bytes {}-", range.start))),
                200 => range.start == 0,
                status => return Err(Error::Refused(status)),
            };
            if !is_right {
                return Err(Error::Unusable("the server does not give parts of a file".to_owned()));
            }
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let mut body = response.into_body().into_reader();
            body.read_exact(&mut bytes).map_err(cut_off)?;
            // A connection is used again only once its end has been seen.
            let _ = body.read(&mut [0]);
            Ok(bytes)
        })
    }
}

#[cfg(test)]
impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self[range.start as usize..range.end as usize].to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_follows_a_redirect_only_within_the_hub() {
        let mut request = Request {
            method: "GET".to_owned(),
            url: "https://hub.test/a/b".to_owned(),
            headers: [("authorization".to_owned(), "Bearer x".to_owned())].into(),
            body: None,
        };
        redirect(&mut request, "/c?d=e");
        assert_eq!((request.url.as_str(), request.headers.len()), ("https://hub.test/c?d=e", 1));
        redirect(&mut request, "https://huggingface.co/c");
        assert_eq!(request.headers.len(), 1);
        redirect(&mut request, "http://huggingface.co/c");
        assert!(request.headers.is_empty());
    }

    #[test]
    fn the_wait_is_what_the_hub_asks_for_up_to_one_window() {
        assert_eq!(time_to_wait(Some(r#""api";r=0;t=55"#), Some("9")), Some(Duration::from_secs(55)));
        assert_eq!(time_to_wait(None, Some("86400")), Some(LONGEST_WAIT));
        assert_eq!(time_to_wait(Some("r=0"), None), None);
    }
}
