//! Answers one request, from the cache or from the Hub.

use std::collections::{BTreeMap, HashMap};
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memfit_protocol::hub::{Reply, Request};

use crate::cache::{self, Cache, Entry};
use crate::client::{Client, Head, RemoteFile, with_method};
use crate::hollow::{self, Form};
use crate::{Error, Result, lock};

/// After this, the Hub is asked whether a branch has moved on. If it cannot be reached, the old answer stands.
const FRESH: Duration = Duration::from_hours(24);

pub struct Hub {
    client: Client,
    cache: Cache,
    is_offline: bool,
    /// In scratch space, where the job can read.
    files: PathBuf,
    /// So that all trials get the same answer, and ranks that ask at once cause one download.
    replies: Mutex<HashMap<String, Arc<Mutex<Option<Reply>>>>>,
    /// Why the Hub could not be reached. It is then not waited for again.
    silence: Mutex<Option<String>>,
    /// For each repository that gave trouble, what to tell the user if the job fails.
    troubles: Mutex<BTreeMap<String, String>>,
}

/// `{repository}/resolve/{revision}/{name}`, with the Hub's address in front.
struct FileAddress<'a> {
    repository: &'a str,
    name: &'a str,
}

impl<'a> FileAddress<'a> {
    fn of(url: &'a str) -> Option<Self> {
        let (repository, rest) = url.split_once("/resolve/")?;
        Some(Self { repository, name: rest.split_once('/')?.1.split('?').next()? })
    }

    /// As the user writes it.
    fn model(&self) -> &str {
        self.repository.splitn(4, '/').last().unwrap_or_default()
    }
}

impl Hub {
    pub fn new(files: PathBuf, cache: Option<PathBuf>, is_offline: bool) -> Self {
        Self {
            client: Client::new(),
            cache: Cache(cache),
            is_offline,
            files,
            replies: Mutex::default(),
            silence: Mutex::default(),
            troubles: Mutex::default(),
        }
    }

    pub fn answer(&self, request: &Request) -> Reply {
        let key = cache::key(&[&request.method, &request.url, request.body.as_deref().unwrap_or_default()]);
        let token = request.headers.get("authorization").map_or("", String::as_str);
        let slot = lock(&self.replies).entry(cache::key(&[&key, token])).or_default().clone();
        let address = FileAddress::of(&request.url);
        let reply = || match &address {
            Some(address) if request.method == "GET" => self.file(request, address),
            _ => self.passed_on(request, &key),
        };
        let reply = lock(&slot)
            .get_or_insert_with(|| {
                reply().unwrap_or_else(|error| Reply::Failed { reason: error.to_string() })
            })
            .clone();
        if let Some((address, trouble)) = address.and_then(|it| trouble(&it, &reply).map(|words| (it, words)))
        {
            lock(&self.troubles).entry(address.model().to_owned()).or_insert(trouble);
        }
        reply
    }

    /// What may have made a job fail, best of a repository that its output names.
    pub fn trouble(&self, output: &str) -> Option<String> {
        let troubles = lock(&self.troubles);
        let named = troubles.iter().find(|(model, _)| output.contains(*model));
        named.or(troubles.first_key_value()).map(|(_, words)| words.clone())
    }

    fn passed_on(&self, request: &Request, key: &str) -> Result<Reply> {
        let kept = self.cache.get::<Head>(key);
        let ask = || match FileAddress::of(&request.url) {
            Some(_) if request.method == "HEAD" => Ok((self.client.head_with_size(request)?, Vec::new())),
            _ => self.client.whole(request),
        };
        let (head, body) = match kept {
            Some(Entry { label, bytes, age }) if age < FRESH => (label, bytes),
            _ => match (self.online(ask), kept) {
                (Ok((head, body)), _)
                    if head.status == 200 || head.header("x-repo-commit").is_some() && head.status == 404 =>
                {
                    self.cache.put(key, &head, &body);
                    (head, body)
                }
                (_, Some(Entry { label, bytes, .. })) => (label, bytes),
                (answer, None) => answer?,
            },
        };
        let file = self.publish(|mut file| file.write_all(&body))?;
        Ok(Reply::Answered { status: head.status, headers: head.headers, file, lacks_weights: false })
    }

    fn file(&self, request: &Request, address: &FileAddress) -> Result<Reply> {
        let head = match self.answer(&with_method(request, "HEAD")) {
            Reply::Answered { status: 200, headers, .. } => Head { status: 200, headers },
            other => return Ok(other),
        };
        let missing = |what| Error::Unusable(format!("the server gave no {what}, so it may not be a Hub"));
        let etag = head.header("x-linked-etag").or(head.header("etag")).ok_or_else(|| missing("ETag"))?;
        let commit = head.header("x-repo-commit").ok_or_else(|| missing("commit"))?;
        let key = cache::key(&[address.repository, address.name, etag]);
        let (layout, bytes) = if let Some(Entry { label, bytes, .. }) = self.cache.get(&key) {
            (label, bytes)
        } else {
            // The branch may have moved since the headers were kept.
            let url = format!("{}/resolve/{commit}/{}", address.repository, address.name);
            let size = head.file_bytes().ok_or_else(|| missing("size"))?;
            let remote = RemoteFile::new(&self.client, Request { url, ..request.clone() }, size);
            let (layout, bytes) = self.online(|| hollow::fetch(address.name, &remote))?;
            self.cache.put(&key, &layout, &bytes);
            (layout, bytes)
        };
        if layout.form == Form::Blank {
            let words = format!(
                "if it reads {} of {}, that cannot be had without its weights; use --allow-network in place of \
                 --no-weights",
                address.name,
                address.model()
            );
            lock(&self.troubles).entry(address.model().to_owned()).or_insert(words);
        }
        let file = self.publish(|file| layout.write(&bytes, file))?;
        Ok(Reply::Answered {
            status: 200,
            headers: head.headers,
            file,
            lacks_weights: layout.form != Form::Whole,
        })
    }

    fn online<T>(&self, ask: impl FnOnce() -> Result<T>) -> Result<T> {
        let offline = self.is_offline.then(|| "HF_HUB_OFFLINE is set".to_owned());
        if let Some(reason) = offline.or_else(|| lock(&self.silence).clone()) {
            return Err(Error::Silent(reason));
        }
        ask().inspect_err(|error| {
            if let Error::Silent(reason) = error {
                *lock(&self.silence) = Some(reason.clone());
            }
        })
    }

    fn publish(&self, write: impl FnOnce(&std::fs::File) -> io::Result<()>) -> io::Result<PathBuf> {
        let (file, path) = tempfile::NamedTempFile::new_in(&self.files)?.keep()?;
        write(&file)?;
        file.set_permissions(Permissions::from_mode(0o400)).map(|()| path)
    }
}

fn trouble(address: &FileAddress, reply: &Reply) -> Option<String> {
    let model = address.model();
    match reply {
        Reply::Failed { reason } => Some(format!("memfit could not fetch {model}: {reason}")),
        Reply::Answered { status: 401 | 403, .. } => Some(format!(
            "the Hub refused access to {model}; check its name, and for a gated or private model accept its terms \
             and run `hf auth login`, or set HF_TOKEN"
        )),
        Reply::Answered { .. } => None,
    }
}
