//! Downloading models from a Hugging Face hub into its usual cache.

mod cache;
mod client;
mod name;
mod select;

use std::env;
use std::fs;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use hearth_base::{During, Progress, Result, err, warn};

use cache::Cache;
use client::{Client, Failure, Listing};
pub use name::ModelName;

/// Where the hub and its cache are.
#[derive(Clone)]
pub struct Hub {
    /// The hub's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder that holds one `models--OWNER--NAME` folder per model.
    pub cache: PathBuf,
    /// The access token for private and gated models.
    pub token: Option<String>,
    /// Use only what is cached.
    pub offline: bool,
    /// How long to wait for a connection, an answer or its next bytes.
    pub timeout: Duration,
    /// The wait before a failed request is made again. It doubles each time.
    pub backoff: Duration,
}

/// What the caller can make use of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    /// A Transformers checkpoint, to convert.
    Checkpoint,
    /// A ready GGUF file if the repository has one, or else a checkpoint.
    Runnable,
    /// PowerInfer's predictors.
    Predictors,
}

/// A model in the cache.
#[derive(Debug)]
pub struct Snapshot {
    /// The commit that was downloaded.
    pub commit: String,
    /// The folder that holds its files.
    pub folder: PathBuf,
    /// The GGUF file, if that is what was chosen.
    pub gguf: Option<PathBuf>,
}

impl Hub {
    /// Reads the variables that Hugging Face's own clients read.
    pub fn from_env() -> Result<Self> {
        let text = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let home = match path_variable("HF_HOME") {
            Some(home) => home,
            None => user_cache()?.join("huggingface"),
        };
        let token_file = path_variable("HF_TOKEN_PATH").unwrap_or(home.join("token"));
        let token = text("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let truthy = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| {
            let seconds = value.trim().parse::<NonZeroU32>();
            seconds.inspect_err(|_| warn!("HF_HUB_DOWNLOAD_TIMEOUT is not used: '{value}' is no count of seconds")).ok()
        });
        Ok(Self {
            endpoint: text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path_variable("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(truthy),
            timeout: Duration::from_secs(seconds.map_or(30, |seconds| seconds.get().into())),
            backoff: Duration::from_secs(1),
        })
    }

    /// Brings the cache up to date with `name`. If the hub cannot be reached or refuses, the cache answers.
    pub fn fetch(&self, name: &ModelName, want: Want, progress: Progress) -> Result<Snapshot> {
        let fetched = if self.offline {
            self.cached(name, want).during(|| "HF_HUB_OFFLINE is set and the cache cannot supply it")
        } else {
            let client = Client::new(self);
            let cached = self.cached(name, want).ok();
            // Nobody should wait for retries who has the model already.
            let listed = match cached {
                Some(_) => client.list(name).map_err(Failure::cause),
                None => client.persist(|| client.list(name)),
            };
            match (listed, cached) {
                (Ok(listing), _) => self.download(&client, name, &listing, want, progress),
                (Err(cause), Some(cached)) => {
                    warn!("{cause}; using the cached {}", cached.gguf.as_ref().unwrap_or(&cached.folder).display());
                    Ok(cached)
                }
                (Err(cause), None) => Err(cause),
            }
        };
        fetched.during(|| format!("cannot get {name}"))
    }

    /// The commit that `name` had at its last download, without asking the hub.
    pub fn cached_commit(&self, name: &ModelName) -> Option<String> {
        Cache::new(&self.cache, name).commit(&name.revision)
    }

    fn cached(&self, name: &ModelName, want: Want) -> Result<Snapshot> {
        let cache = Cache::new(&self.cache, name);
        let commit = cache.commit(&name.revision).ok_or_else(|| err!("it is not in {}", self.cache.display()))?;
        let files = choose(&cache.files(&commit)?, name, want)?;
        Ok(snapshot(&cache, commit, &files))
    }

    fn download(
        &self,
        client: &Client,
        name: &ModelName,
        listing: &Listing,
        want: Want,
        progress: Progress,
    ) -> Result<Snapshot> {
        let cache = Cache::new(&self.cache, name);
        let files = choose(&listing.files, name, want)?;
        let commit = &listing.commit;
        let unwritable = || format!("cannot write to {}", self.cache.display());
        let fetch_file = |file: &str| -> Result<()> {
            let remote = client.persist(|| client.identify(listing, file))?;
            let _lock = cache.lock(&remote.etag).during(unwritable)?;
            let blob = cache.blob(&remote.etag);
            if !blob.is_file() && !cache.snapshot(commit).join(file).is_file() {
                client.download(&remote, &blob, file, progress)?;
            }
            cache.link(commit, file, &remote.etag).during(unwritable)
        };
        for file in &files {
            if !cache.snapshot(commit).join(file).is_file() {
                fetch_file(file).during(|| file.clone())?;
            }
            // It comes before the weights, which may take an hour.
            if file == "config.json" && want != Want::Predictors {
                crate::convert::check_config(&cache.snapshot(commit))?;
            }
        }
        cache.record(&name.revision, commit).during(unwritable)?;
        Ok(snapshot(&cache, commit.clone(), &files))
    }
}

fn choose(files: &[String], name: &ModelName, want: Want) -> Result<Vec<String>> {
    let has_gguf = files.iter().any(|file| file.ends_with(".gguf"));
    if want == Want::Predictors {
        select::predictors(files)
    } else if want == Want::Runnable && (has_gguf || name.tag.is_some()) {
        select::gguf(files, name.tag.as_deref())
    } else {
        select::checkpoint(files)
    }
}

fn snapshot(cache: &Cache, commit: String, files: &[String]) -> Snapshot {
    let folder = cache.snapshot(&commit);
    let gguf = files.first().filter(|file| file.ends_with(".gguf")).map(|file| folder.join(file));
    Snapshot { commit, folder, gguf }
}

/// `$XDG_CACHE_HOME`, or `~/.cache`, which is where the hub's clients look on every platform.
pub(crate) fn user_cache() -> Result<PathBuf> {
    let folder = path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    folder.ok_or_else(|| err!("there is no home folder to keep models in; set XDG_CACHE_HOME"))
}

/// A folder from the environment. Settings files often leave a leading `~` unexpanded.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
