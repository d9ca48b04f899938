//! Finds a Hub model's files on this machine, or downloads them.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use crate::{LoadError, Tokenizer, system_tls};

const MAX_DOWNLOAD_BYTES: u64 = 256 << 20;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OFFLINE: &str = "it is not on this machine, and HF_HUB_OFFLINE is set";

/// A file's length, if it is known, and its content.
type Opened = (Option<u64>, Box<dyn Read>);

pub struct Hub {
    endpoint: String,
    token: Option<String>,
    offline: bool,
    /// The cache that Hugging Face's own clients keep. It is only read.
    shared_cache: Option<PathBuf>,
    downloads: PathBuf,
}

impl Hub {
    /// Obeys the same variables as Hugging Face's clients. Downloads are kept in `downloads`.
    pub fn from_env(downloads: PathBuf) -> Self {
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| var(name).map(PathBuf::from);
        let cache_home =
            path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(cache_home?.join("huggingface")));
        let saved_token = || std::fs::read_to_string(home.as_ref()?.join("token")).ok();
        Self {
            endpoint: var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: var("HF_TOKEN").or_else(saved_token),
            offline: var("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true")),
            shared_cache: path("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))),
            downloads,
        }
    }

    /// The tokenizer file of a model that an engine names by its folder or its Hub id, if it is
    /// on this machine.
    pub fn find(&self, model: &str) -> Option<PathBuf> {
        let path = Path::new(model);
        if path.is_absolute() {
            return Some(path.join("tokenizer.json")).filter(|file| file.is_file());
        }
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return None;
        }
        let shared = self.snapshot(model).map(|folder| folder.join("tokenizer.json"));
        shared.into_iter().chain([self.download_path(model)]).find(|file| file.is_file())
    }

    /// Any file of a model, of which only what is read is downloaded. `None` if there is no such
    /// file. Offline, it comes from the cache of Hugging Face's clients.
    pub fn open(&self, id: &str, name: &str) -> Result<Option<Opened>, LoadError> {
        let failed = |reason: String| LoadError::Download { id: id.to_owned(), reason };
        if self.offline {
            let folder = self.snapshot(id).ok_or_else(|| failed(OFFLINE.into()))?;
            let Ok(file) = File::open(folder.join(name)) else { return Ok(None) };
            return Ok(Some((file.metadata().ok().map(|facts| facts.len()), Box::new(file))));
        }
        match self.get(id, name) {
            Ok(body) => Ok(Some((body.content_length(), Box::new(body.into_reader())))),
            Err(ureq::Error::StatusCode(404)) => Ok(None),
            Err(error) => Err(failed(explain(&error, name))),
        }
    }

    /// Downloads only if this machine lacks it.
    pub fn load(&self, id: &str) -> Result<Tokenizer, LoadError> {
        if let Some(file) = self.find(id) {
            return Tokenizer::load(&file);
        }
        let failed = |reason: String| LoadError::Download { id: id.to_owned(), reason };
        let text = self.download(id).map_err(failed)?;
        let tokenizer = Tokenizer::parse(&text).map_err(|error| failed(error.to_string()))?;
        // Without the copy, the next start downloads it again.
        let _ = self.save(id, &text);
        Ok(tokenizer)
    }

    fn snapshot(&self, id: &str) -> Option<PathBuf> {
        let repo = self.shared_cache.as_ref()?.join(format!("models--{}", id.replace('/', "--")));
        let revision = std::fs::read_to_string(repo.join("refs/main")).ok()?;
        Some(repo.join("snapshots").join(revision.trim()))
    }

    fn download_path(&self, id: &str) -> PathBuf {
        self.downloads.join(format!("{}.json", id.replace('/', "--")))
    }

    /// Through a temporary file, so that no other process reads half of it.
    fn save(&self, id: &str, text: &str) -> std::io::Result<()> {
        std::fs::create_dir_all(&self.downloads)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.downloads)?;
        file.write_all(text.as_bytes())?;
        file.persist(self.download_path(id))?;
        Ok(())
    }

    fn download(&self, id: &str) -> Result<String, String> {
        if self.offline {
            return Err(OFFLINE.into());
        }
        let read =
            |mut body: ureq::Body| body.with_config().limit(MAX_DOWNLOAD_BYTES).read_to_string();
        let name = "tokenizer.json";
        self.get(id, name).and_then(read).map_err(|error| explain(&error, name))
    }

    fn get(&self, id: &str, name: &str) -> Result<ureq::Body, ureq::Error> {
        let agent = ureq::Agent::config_builder()
            .tls_config(system_tls())
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(DOWNLOAD_TIMEOUT));
        let url = format!("{}/{id}/resolve/main/{name}", self.endpoint.trim_end_matches('/'));
        let mut request = agent.build().new_agent().get(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        Ok(request.call()?.into_body())
    }
}

fn explain(error: &ureq::Error, name: &str) -> String {
    match error {
        ureq::Error::StatusCode(status @ 401..=404) => format!(
            "status {status}; check that the model has a {name}, and set HF_TOKEN if it is gated"
        ),
        error => error.to_string(),
    }
}
