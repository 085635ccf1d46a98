//! Recognises, in a failed job's output, the failures that its protection causes.

use crate::Policy;
use crate::protocol::{Files, Mechanism, Namespaces};

pub fn network_closed(policy: Policy) -> &'static str {
    if policy.no_weights {
        "the network is closed in a dry run, but for the weights of models; --allow-network opens it"
    } else {
        "the network is closed in a dry run; --no-weights loads a model without downloading it, and \
         --allow-network opens the network"
    }
}

/// What Transformers, Diffusers and vLLM say of a folder that has only a config, in lower case.
const NO_WEIGHTS: &[&str] = &["error no file named", "cannot find any model weights"];

/// What C, Python, curl, Ultralytics and the Hugging Face libraries say when offline, in lower case.
const OFFLINE: &[&str] = &[
    "network is unreachable",
    "temporary failure in name resolution",
    "name or service not known",
    "could not resolve host",
    "unable to resolve host",
    "couldn't connect to",
    "connection refused",
    "cannot connect to proxy",
    "couldn't reach",
    "download failure",
    "hf_hub_offline",
    "localentrynotfounderror",
    "offline mode",
    "offlinemodeisenabled",
    "outgoing traffic has been disabled",
];

pub fn is_for_want_of_space(output: &str) -> bool {
    ["No space left on device", "Disk quota exceeded"].iter().any(|words| output.contains(words))
}

pub fn explain(output: &str, policy: Policy, mechanism: Mechanism) -> Option<String> {
    let output = output.to_lowercase();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| output.contains(phrase));
    let unredirected: &[&str] = match (mechanism.files, mechanism.namespaces) {
        (Files::Overlay, Namespaces::User) => {
            &["read-only file system", "value too large for defined", "invalid cross-device link"]
        }
        (Files::Overlay, _) => &["read-only file system"],
        (Files::Redirect, _) => &["invalid cross-device link"],
        (Files::Real, _) => return None,
    };
    let explanation = if !policy.allow_network && mentions(OFFLINE) {
        network_closed(policy)
    } else if !policy.no_weights && mentions(NO_WEIGHTS) {
        "the model's folder has no weights, and with --no-weights its config is enough"
    } else if mentions(unredirected) {
        "a write may have been refused because the dry run could not redirect it; \
         your files are unchanged, so point the job's output at a new folder"
    } else {
        return None;
    };
    Some(explanation.to_owned())
}
