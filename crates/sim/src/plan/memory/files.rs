//! Where a model's files are: in a folder, or on the Hub.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::Value;
use tailwise_prompt::Hub;

pub const CONFIG: &str = "config.json";
/// The index of a model with a trillion parameters has about 25 MB.
const MAX_JSON_BYTES: u64 = 256 << 20;
/// A clone without Git LFS has small text files that start so, in place of the large ones.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub enum Files {
    Folder(PathBuf),
    Hub { hub: Hub, id: String },
}

pub struct Opened {
    pub bytes: Option<u64>,
    pub content: BufReader<Box<dyn Read>>,
}

impl Files {
    /// Also gives the name of the file to start from. Something on disk wins over a Hub id.
    pub fn locate(name: &str) -> anyhow::Result<(Self, String)> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok((Self::Folder(path.into()), entry_of(path)?));
        }
        if let Some((folder, file)) = path.parent().zip(path.file_name()).filter(|_| path.exists())
        {
            return Ok((Self::Folder(folder.into()), file.to_string_lossy().into()));
        }
        let is_name = |part: &&str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let parts: Vec<_> = name.split('/').collect();
        let is_gguf = name.ends_with(".gguf");
        let entry = match parts[..] {
            _ if !parts.iter().all(is_name) || name.ends_with(".json") => None,
            [_, _] if !is_gguf => Some(CONFIG.into()),
            [_, _, _, ..] if is_gguf => Some(parts[2..].join("/")),
            _ => None,
        };
        let entry = entry.context("there is no such file or folder, and it is no Hub id")?;
        let (hub, id) = (Hub::from_env(PathBuf::new()), parts[..2].join("/"));
        Ok((Self::Hub { hub, id }, entry))
    }

    /// `None` if it is not there.
    pub fn open(&self, name: &str) -> anyhow::Result<Option<Opened>> {
        let found = match self {
            Self::Folder(folder) => match File::open(folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                file => {
                    let file = file.with_context(|| format!("cannot read {name}"))?;
                    Some((Some(file.metadata()?.len()), Box::new(file) as Box<dyn Read>))
                }
            },
            Self::Hub { hub, id } => hub.open(id, name)?,
        };
        let Some((bytes, content)) = found else { return Ok(None) };
        let mut content = BufReader::new(content);
        let start = content.fill_buf().with_context(|| format!("cannot read {name}"))?;
        Ok((!start.starts_with(LFS_POINTER)).then_some(Opened { bytes, content }))
    }

    pub fn require(&self, name: &str) -> anyhow::Result<Opened> {
        self.open(name)?.with_context(|| match self {
            Self::Folder(_) => format!("{name} is missing, or is only a Git LFS pointer"),
            Self::Hub { id, .. } => format!(
                "there is no such file or folder, and the Hub has no {name} for {id}; \
                 for a GGUF model write {id}/FILE.gguf"
            ),
        })
    }

    pub fn json(&self, name: &str) -> anyhow::Result<Option<Value>> {
        self.open(name)?.map(|file| file.json(name)).transpose()
    }
}

impl Opened {
    pub fn json(self, name: &str) -> anyhow::Result<Value> {
        let text = std::io::read_to_string(self.content.take(MAX_JSON_BYTES))
            .with_context(|| format!("cannot read {name} as UTF-8 text"))?;
        // Python writes these two words, which JSON lacks. As a size, this number is refused.
        let text =
            tailwise_core::without_bom(&text).replace("Infinity", "1e99").replace("NaN", "1e99");
        serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))
    }
}

/// The name of each part of a split model, from that of any: `NAME-00002-of-00003.EXTENSION`.
pub fn parts_of(name: &str) -> Option<Vec<String>> {
    let (start, end) = name.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let count: u16 = end.split_once('.')?.0.parse().ok().filter(|count| *count > 0)?;
    let digits = number.parse::<u16>().ok().map(|_| number.len())?;
    Some((1..=count).map(|part| format!("{stem}-{part:0digits$}-of-{end}")).collect())
}

/// The names in a folder that end so, in order.
pub fn list(folder: &Path, ending: &str) -> anyhow::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in Path::new(".").join(folder).read_dir()? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| name.ends_with(ending)));
    }
    names.sort();
    Ok(names)
}

fn entry_of(folder: &Path) -> anyhow::Result<String> {
    let mut models = list(folder, ".gguf")?;
    let is_first_part = |name: &String| parts_of(name).is_none_or(|parts| parts[0] == *name);
    models.retain(|name| is_first_part(name) && !name.contains("mmproj"));
    // A folder of GGUF files may keep the config of the model that they were made from.
    if folder.join(CONFIG).exists()
        && (models.is_empty() || !list(folder, ".safetensors")?.is_empty())
    {
        return Ok(CONFIG.into());
    }
    ensure!(models.len() <= 1, "it has several models; name one: {}", models.join(", "));
    let Some(model) = models.pop() else { bail!("it has no {CONFIG} and no GGUF file") };
    Ok(model)
}
