//! A model on the Hugging Face hub, read in ranges from one commit.

mod client;
mod error;
mod names;
mod range;
mod resolver;
mod retry;
mod settings;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wastenot_io::source::Source;

use client::{Client, Reply};
pub use error::HubError;
use names::{Repository, is_commit};
pub use names::{folder_name, name_of_folder};
use retry::{Backoff, Fault};
pub use settings::{HubSettings, OnRetry};
pub use ureq::Proxy;

/// Someone who is offline should hear so at once, while a download under way is worth waiting for.
const ATTEMPTS_TO_OPEN: u32 = 4;

/// One commit of a repository. Threads may share it; each read in flight has a connection of its own.
///
/// As a [`Source`], it gives errors that hold a [`HubError`].
pub struct Hub {
    client: Client,
    settings: HubSettings,
    /// Its revision is a commit.
    repository: Repository,
    /// Each file has a lock of its own, so that threads that want the same one ask the hub once.
    files: Mutex<HashMap<String, Arc<Mutex<Lookup>>>>,
}

#[derive(Default)]
enum Lookup {
    #[default]
    Unknown,
    Absent,
    Found(Target),
}

/// Where a file's bytes are: for large files, a signed address that expires.
#[derive(Clone, PartialEq)]
struct Target {
    url: String,
    len_bytes: u64,
}

/// What these locks guard is replaced whole, so a panic elsewhere cannot leave it half written.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hub {
    /// Opens `name` with the settings of [`HubSettings::from_env`].
    pub fn from_env(name: &str) -> Result<Self, HubError> {
        Self::open(name, HubSettings::from_env())
    }

    /// Opens `owner/model` or `owner/model@revision`, and pins it to the commit that the revision now names.
    pub fn open(name: &str, settings: HubSettings) -> Result<Self, HubError> {
        let mut repository = Repository::parse(name)?;
        let client = Client::new(&settings)?;
        // Asking for a file, unlike asking the API, also shows whether we may download.
        let url = repository.file_url(client.endpoint(), "config.json")?;
        let backoff = Backoff::new(settings.attempts.min(ATTEMPTS_TO_OPEN), &settings);
        let commit = backoff.run(&repository, "config.json", || {
            let reply = client.head(&url)?;
            match &reply.commit {
                Some(commit) if is_commit(commit) && (reply.is_found() || reply.is_absent()) => {
                    Ok(commit.clone())
                }
                _ if reply.is_found() => Err(HubError::NotAHub { endpoint: client.host() }.into()),
                _ => Err(reply.refusal(&repository)),
            }
        })?;
        repository.revision = commit;
        Ok(Self { client, settings, repository, files: Mutex::default() })
    }

    fn backoff(&self) -> Backoff<'_> {
        Backoff::new(self.settings.attempts, &self.settings)
    }

    fn lookup(&self, name: &str) -> Arc<Mutex<Lookup>> {
        Arc::clone(lock(&self.files).entry(name.to_owned()).or_default())
    }

    fn target(&self, name: &str) -> Result<Option<Target>, Fault> {
        let lookup = self.lookup(name);
        let mut lookup = lock(&lookup);
        if let Lookup::Unknown = *lookup {
            let reply = self.client.head(&self.repository.file_url(self.client.endpoint(), name)?)?;
            *lookup = if reply.is_found() {
                let len_bytes =
                    reply.file_len().ok_or_else(|| Fault::passing("the reply gives no length"))?;
                Lookup::Found(Target { url: reply.url, len_bytes })
            } else if reply.is_absent() {
                Lookup::Absent
            } else {
                return Err(reply.refusal(&self.repository));
            };
        }
        Ok(if let Lookup::Found(target) = &*lookup { Some(target.clone()) } else { None })
    }

    /// Leaves alone a target that another thread has already renewed.
    fn replace_target(&self, name: &str, stale: &Target, fresh: Lookup) {
        let lookup = self.lookup(name);
        let mut lookup = lock(&lookup);
        if matches!(&*lookup, Lookup::Found(target) if target == stale) {
            *lookup = fresh;
        }
    }

    /// Makes one request for all of `unread`, and takes what arrives off its front.
    fn read_once(&self, name: &str, offset_bytes: u64, unread: &mut &mut [u8]) -> Result<(), Fault> {
        let (model, file) = (|| self.repository.to_string(), || name.to_owned());
        let target =
            self.target(name)?.ok_or_else(|| HubError::NoSuchFile { model: model(), file: file() })?;
        let wanted = offset_bytes..offset_bytes.saturating_add(unread.len() as u64);
        if wanted.end > target.len_bytes {
            return Err(
                HubError::PastEnd { model: model(), file: file(), len_bytes: target.len_bytes }.into()
            );
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let reply = self.client.get(&target.url, &wanted).and_then(|reply| self.accept(reply));
        let reply = reply.inspect_err(|_| self.replace_target(name, &target, Lookup::Unknown))?;
        if reply.url != target.url {
            self.replace_target(name, &target, Lookup::Found(Target { url: reply.url.clone(), ..target }));
        }
        range::receive(reply, wanted, target.len_bytes, unread)
    }

    fn accept(&self, reply: Reply) -> Result<Reply, Fault> {
        if reply.is_found() {
            return Ok(reply);
        }
        // Stores differ in how they refuse an expired address. If access is really gone, the hub will say so
        // when it is asked for a new one.
        Err(match reply.refusal(&self.repository) {
            passing @ Fault::Passing { .. } => passing,
            _ => Fault::passing(reply.status_line()),
        })
    }
}

impl Source for Hub {
    fn location(&self) -> String {
        self.repository.to_string()
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn len(&self, name: &str) -> io::Result<Option<u64>> {
        let target = self.backoff().run(&self.repository, name, || self.target(name))?;
        Ok(target.map(|target| target.len_bytes))
    }

    fn read_at(&self, name: &str, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()> {
        let wanted_bytes = buffer.len();
        let mut unread = buffer;
        loop {
            // A request that brings any bytes is a success, so only faults without progress use up attempts.
            self.backoff().run(&self.repository, name, || {
                self.read_once(name, offset_bytes + (wanted_bytes - unread.len()) as u64, &mut unread)
            })?;
            if unread.is_empty() {
                return Ok(());
            }
        }
    }
}
