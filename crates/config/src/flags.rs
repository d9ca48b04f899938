use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use tailwise_core::Policy;

use crate::{Auth, LogFormat, SloPatch, TokenizerSource};

/// The command line's settings. They override the file, for every model and tenant.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub listen: Option<SocketAddr>,
    pub admin_listen: Option<SocketAddr>,
    pub data_dir: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    pub auth: Option<Auth>,
    pub log_format: Option<LogFormat>,
    pub slo: SloPatch,
    pub policy: Option<Policy>,
    pub tokenizer: Option<TokenizerSource>,
}
