//! The start of a GGUF file: its metadata and its list of tensors.

use std::io::{self, Read};

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

use crate::plan::memory::config::MAX_LAYERS;
use crate::plan::memory::files::Opened;

pub const MAGIC: &[u8] = b"GGUF";
/// The largest vocabularies take about 20 MB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Of keys, and of tensors. Large models have a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// Longer strings are cut. Keys and names are far shorter, and templates are not needed.
const KEPT_STRING_BYTES: u64 = 256;
const ARRAY: u32 = 9;

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Tensor>,
    /// What follows the header.
    pub data_bytes: u64,
}

pub struct Tensor {
    pub name: String,
    pub parameters: f64,
}

struct Reader<R>(io::Take<R>);

impl Header {
    pub fn read(file: Opened) -> anyhow::Result<Self> {
        let mut reader = Reader(file.content.take(MAX_HEADER_BYTES));
        ensure!(reader.bytes::<4>()? == MAGIC, "it does not start with GGUF");
        let version = reader.u32()?;
        ensure!(matches!(version, 2 | 3), "its version is {version}, and not 2 or 3");
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        ensure!(
            tensor_count.max(key_count) <= MAX_ENTRIES,
            "it has over {MAX_ENTRIES} keys or tensors"
        );
        let mut metadata = Map::new();
        for _ in 0..key_count {
            let key = reader.string()?;
            let value = match reader.u32()? {
                ARRAY => reader.array()?,
                kind => reader.scalar(kind)?,
            };
            metadata.insert(key, value);
        }
        let (mut tensors, mut end) = (Vec::new(), 0f64);
        for _ in 0..tensor_count {
            let (name, mut parameters) = (reader.string()?, 1.0);
            for _ in 0..reader.u32()? {
                parameters *= reader.u64()? as f64;
            }
            let (format, offset) = (reader.u32()?, reader.u64()?);
            end = end.max(offset as f64 + parameters * least_bits(format) / 8.0);
            tensors.push(Tensor { name, parameters });
        }
        let header_bytes = MAX_HEADER_BYTES - reader.0.limit();
        let data_bytes =
            file.bytes.context("its length is not known")?.saturating_sub(header_bytes);
        ensure!(end <= data_bytes as f64, "it ends before its last tensor does");
        Ok(Self { metadata, tensors, data_bytes })
    }
}

/// For each value of a tensor, by ggml's number for its type.
fn least_bits(format: u32) -> f64 {
    match format {
        0 => 32.0,
        1 | 30 => 16.0,
        8 => 8.5,
        24 => 8.0,
        14 => 6.5625,
        7 => 6.0,
        6 | 13 => 5.5,
        3 => 5.0,
        2 | 12 => 4.5,
        11 => 3.4375,
        10 => 2.625,
        _ => 1.0,
    }
}

impl<R: Read> Reader<R> {
    fn bytes<const N: usize>(&mut self) -> anyhow::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).context("it ends within its header")?;
        Ok(bytes)
    }

    fn u32(&mut self) -> anyhow::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> anyhow::Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> anyhow::Result<String> {
        let (length, mut kept) = (self.u64()?, Vec::new());
        let mut string = self.0.by_ref().take(length);
        string.by_ref().take(KEPT_STRING_BYTES).read_to_end(&mut kept)?;
        io::copy(&mut string, &mut io::sink())?;
        Ok(String::from_utf8_lossy(&kept).into())
    }

    /// It keeps no more entries than a model has layers, which leaves out most of a vocabulary.
    fn array(&mut self) -> anyhow::Result<Value> {
        let (kind, length, mut kept) = (self.u32()?, self.u64()?, Vec::new());
        for _ in 0..length {
            let entry = self.scalar(kind)?;
            kept.extend((kept.len() < MAX_LAYERS).then_some(entry));
        }
        Ok(kept.into())
    }

    fn scalar(&mut self, kind: u32) -> anyhow::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => bail!("it has a value of the unknown type {kind}"),
        })
    }
}
