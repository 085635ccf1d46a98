//! The proxy and the certificates that Python's clients would use.

use std::env;

use ureq::Proxy;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, parse_pem};

fn variable(name: &str) -> Option<String> {
    [name.to_lowercase(), name.to_uppercase()]
        .iter()
        .find_map(|it| env::var(it).ok().filter(|it| !it.is_empty()))
}

/// The scheme's own comes before `all_proxy`. ureq has them the other way round.
pub fn proxy_for(address: &Uri) -> Option<Proxy> {
    let is_exempt = Proxy::try_from_env().is_some_and(|any| any.is_no_proxy(address));
    let named = variable(&format!("{}_proxy", address.scheme_str()?)).or_else(|| variable("all_proxy"));
    Proxy::new(&named.filter(|_| !is_exempt)?).ok()
}

/// The platform's verifier reads `SSL_CERT_FILE`, and not the variables of `requests`.
pub fn trusted() -> RootCerts {
    let bundle = variable("requests_ca_bundle").or_else(|| variable("curl_ca_bundle"));
    let Some(pem) = bundle.and_then(|file| std::fs::read(file).ok()) else {
        return RootCerts::PlatformVerifier;
    };
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    RootCerts::new_with_certs(&certificates.collect::<Vec<_>>())
}
