//! The real size of a checkpoint's weights.

use std::collections::BTreeSet;

use super::files::{Files, list, parts_of};

const INDEX: &str = "model.safetensors.index.json";

#[derive(Clone, Copy)]
pub enum Size {
    OfFiles(f64),
    /// The files themselves were not seen.
    InIndex(f64),
}

/// `None` if neither all the files nor their index is at hand.
pub fn size(files: &Files) -> anyhow::Result<Option<Size>> {
    let index = files.json(INDEX)?.unwrap_or_default();
    let stated = index["metadata"]["total_size"].as_f64().filter(|bytes| *bytes > 0.0);
    let shards: BTreeSet<String> = match (index["weight_map"].as_object(), files) {
        // That would take a request for each of up to hundreds of shards.
        (_, Files::Hub { .. }) if stated.is_some() => BTreeSet::new(),
        (Some(map), _) => map.values().filter_map(|file| Some(file.as_str()?.into())).collect(),
        (None, Files::Hub { .. }) => ["model.safetensors".into()].into(),
        (None, Files::Folder(folder)) => {
            let first =
                list(folder, ".safetensors")?.into_iter().find(|name| name.starts_with("model"));
            first.into_iter().flat_map(|name| parts_of(&name).unwrap_or(vec![name])).collect()
        }
    };
    let mut total = 0.0;
    for shard in &shards {
        match files.open(shard)?.and_then(|file| file.bytes) {
            Some(bytes) => total += bytes as f64,
            None => return Ok(stated.map(Size::InIndex)),
        }
    }
    Ok(if total > 0.0 { Some(Size::OfFiles(total)) } else { stated.map(Size::InIndex) })
}
