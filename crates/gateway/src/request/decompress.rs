//! Request bodies with a `Content-Encoding`.

use std::io::{self, Read};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use tailwise_protocol::{ApiError, ErrorCode};

use super::body::{no_room, too_large};
use super::buffers::Charge;

const STEP_BYTES: u64 = 64 << 10;
/// 8 MiB, the most that HTTP's zstd coding allows.
const MAX_WINDOW_LOG: u32 = 23;

#[derive(Clone, Copy)]
pub(super) enum Coding {
    Gzip,
    Deflate,
    Zstd,
}

impl Coding {
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let mut stated = headers.get_all(CONTENT_ENCODING).iter();
        let Some(first) = stated.next() else { return Ok(None) };
        match (&*first.as_bytes().to_ascii_lowercase(), stated.next()) {
            (b"identity", None) => Ok(None),
            (b"gzip" | b"x-gzip", None) => Ok(Some(Self::Gzip)),
            (b"deflate", None) => Ok(Some(Self::Deflate)),
            (b"zstd", None) => Ok(Some(Self::Zstd)),
            _ => Err(ErrorCode::InvalidRequest
                .because("Content-Encoding may be one of gzip, deflate and zstd")),
        }
    }

    pub fn expand(
        self,
        packed: &[u8],
        limit: u64,
        charge: &mut Charge,
    ) -> Result<Vec<u8>, ApiError> {
        let damaged = |error: io::Error| {
            ErrorCode::InvalidRequest.because(format!("the body cannot be decompressed: {error}"))
        };
        let mut reader = self.reader(packed).map_err(damaged)?;
        let mut plain = Vec::new();
        while reader.by_ref().take(STEP_BYTES).read_to_end(&mut plain).map_err(damaged)? > 0 {
            if plain.len() as u64 > limit {
                return Err(too_large("decompressed body", limit));
            } else if !charge.grow_to(plain.len()) {
                return Err(no_room());
            }
        }
        Ok(plain)
    }

    fn reader(self, packed: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Deflate => Box::new(ZlibDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }
}
