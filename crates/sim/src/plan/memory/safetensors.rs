//! The real size of a checkpoint's weights. A file's length does not tell it, since a download may
//! have broken off; its header does.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::files::{Files, Opened, list, parts_of};

const INDEX: &str = "model.safetensors.index.json";
const WHOLE: &str = "model.safetensors";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A tensor, or a table in a config, with one of these in its name is an encoder's.
pub const ENCODERS: [&str; 3] = ["vision", "visual", "audio"];

/// What each source says of the weights' bytes. All are `None` with only a config.
#[derive(Default)]
pub struct Sizes {
    /// If every shard has its header.
    pub in_headers: Option<Tensors>,
    pub in_index: Option<f64>,
    /// Their lengths, if every shard is there but some header cannot be read.
    pub of_files: Option<f64>,
    /// What is wrong with the shards, if any is there.
    pub fault: Option<String>,
    /// Neither an index nor their names tell how many shards there are.
    pub is_uncounted: bool,
}

#[derive(Default)]
pub struct Tensors {
    pub all: Amount,
    /// Those that are not named as an encoder's.
    pub language_model: Amount,
    /// The language model's layers that have a tensor.
    pub layers: BTreeSet<usize>,
    pub has_head: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: f64,
    /// The same, with 32-bit floats at 16 bits.
    pub narrowed_bytes: f64,
    /// Fewer than the parameters, where a quantizer packs several into one.
    pub values: f64,
}

struct Header {
    tensors: BTreeMap<String, Tensor>,
    bytes: u64,
}

#[derive(Deserialize)]
struct Tensor {
    #[serde(default)]
    dtype: String,
    shape: Vec<f64>,
    data_offsets: [f64; 2],
}

pub fn sizes(files: &Files) -> anyhow::Result<Sizes> {
    let index = files.json(INDEX)?.unwrap_or_default();
    let in_index = index["metadata"]["total_size"].as_f64().filter(|bytes| *bytes > 0.0);
    let listed = index["weight_map"].as_object();
    let shards: BTreeSet<String> = match (listed, files) {
        // That would take a request for each of up to hundreds of shards.
        (_, Files::Hub { .. }) if in_index.is_some() => BTreeSet::new(),
        (Some(map), _) => map.values().filter_map(|file| Some(file.as_str()?.into())).collect(),
        (None, Files::Hub { .. }) => [WHOLE.into()].into(),
        (None, Files::Folder(folder)) => shards_among(list(folder, ".safetensors")?),
    };

    let (mut headers, mut lengths, mut cut_short) = (Vec::new(), Vec::new(), None);
    for shard in &shards {
        let Some(file) = files.open(shard)? else {
            headers.push(Err(anyhow!("{shard} is missing, or is only a Git LFS pointer")));
            continue;
        };
        let length = file.bytes.map(|bytes| bytes as f64);
        let header = Header::read(file).with_context(|| format!("{shard} is not safetensors"));
        if let Some((length, whole)) = length.zip(header.as_ref().ok().map(Header::file_bytes))
            && length < whole
        {
            cut_short.get_or_insert(format!("{shard} is cut short, at {length} of {whole} bytes"));
        }
        headers.push(header);
        lengths.push(length);
    }
    if lengths.is_empty() {
        return Ok(Sizes { in_index, ..Sizes::default() });
    }
    let headers: anyhow::Result<Vec<_>> = headers.into_iter().collect();
    let is_unreadable = headers.is_err() && lengths.len() == shards.len();
    let of_files = lengths.into_iter().sum::<Option<f64>>().filter(|_| is_unreadable);
    let is_counted = |name: &String| name == WHOLE || parts_of(name).is_some();
    let is_uncounted = listed.is_none() && !shards.iter().all(is_counted);
    let (in_headers, fault) =
        match headers.and_then(|headers| total(shards.iter().zip(&headers), listed)) {
            Ok(tensors) => (Some(tensors), cut_short),
            Err(why) => (None, Some(format!("{why:#}"))),
        };
    Ok(Sizes { in_headers, in_index, of_files, fault, is_uncounted })
}

/// With the parts that their names tell of. Beside the files that are named `model`, others are a
/// second copy in the maker's own format, such as `consolidated.safetensors`.
fn shards_among(mut names: Vec<String>) -> BTreeSet<String> {
    let has_model = names.iter().any(|name| name.starts_with("model"));
    names.retain(
        |name| if has_model { name.starts_with("model") } else { !name.starts_with("adapter") },
    );
    names.into_iter().flat_map(|name| parts_of(&name).unwrap_or(vec![name])).collect()
}

fn total<'a>(
    shards: impl Iterator<Item = (&'a String, &'a Header)>,
    listed: Option<&Map<String, Value>>,
) -> anyhow::Result<Tensors> {
    let (mut total, mut places) = (Tensors::default(), BTreeMap::new());
    for (shard, header) in shards {
        for (name, tensor) in &header.tensors {
            match places.insert(name, shard) {
                // An index picks one of the two.
                Some(_) if listed.is_some() => continue,
                Some(other) => {
                    bail!("{other} and {shard} both have {name}, and there is no {INDEX}")
                }
                None => {}
            }
            total.all.add(tensor);
            if !ENCODERS.iter().any(|encoder| name.contains(encoder)) {
                total.language_model.add(tensor);
                total.layers.extend(name.split('.').find_map(|part| part.parse::<usize>().ok()));
                total.has_head |= name.contains("lm_head");
            }
        }
    }
    if let Some(name) = listed.into_iter().flat_map(Map::keys).find(|it| !places.contains_key(it)) {
        bail!("{INDEX} lists {name}, which no shard has");
    }
    ensure!(total.all.bytes > 0.0, "its safetensors files have no tensors");
    Ok(total)
}

impl Amount {
    fn add(&mut self, Tensor { dtype, shape, data_offsets: [start, end] }: &Tensor) {
        self.bytes += end - start;
        self.narrowed_bytes += (end - start) / if dtype == "F32" { 2.0 } else { 1.0 };
        self.values += shape.iter().product::<f64>();
    }
}

impl Header {
    /// Its length in eight bytes, and then a JSON object with an entry for each tensor.
    fn read(mut file: Opened) -> anyhow::Result<Self> {
        let mut length = [0; 8];
        file.content.read_exact(&mut length).context("it ends within its header")?;
        let length = u64::from_le_bytes(length);
        ensure!((2..=MAX_HEADER_BYTES).contains(&length), "it has no header");
        let mut entries: Map<_, _> = serde_json::from_reader(file.content.take(length))
            .context("its header is damaged or cut short")?;
        entries.remove("__metadata__");
        let tensors = serde_json::from_value(entries.into()).context("its header is damaged")?;
        Ok(Self { tensors, bytes: 8 + length })
    }

    fn file_bytes(&self) -> f64 {
        let ends = self.tensors.values().map(|tensor| tensor.data_offsets[1]);
        self.bytes as f64 + ends.fold(0.0, f64::max)
    }
}
