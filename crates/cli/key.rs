//! `tailwise key`

use std::io::Write;

use anyhow::{anyhow, ensure};
use tailwise_config::KeyHash;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new key, and the config lines with its hash
    New {
        /// The tenant's name in those lines
        #[arg(default_value = "example")]
        tenant: String,
    },
}

pub fn run(Command::New { tenant }: Command) -> anyhow::Result<()> {
    ensure!(
        tailwise_config::is_name(&tenant),
        "use 1 to 256 printable characters for a tenant's name"
    );
    let mut random = [0; 24];
    getrandom::fill(&mut random).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let key = format!("tw-{}", hex::encode(random));
    let is_bare = tenant.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    // A JSON string is a TOML string too.
    let table = if is_bare { tenant } else { serde_json::to_string(&tenant)? };
    let hash = KeyHash::of(key.as_bytes());
    writeln!(
        std::io::stdout(),
        "The key, for the client. It is stored nowhere, and cannot be shown again:\n\n{key}\n\n\
         For the config:\n\n[tenants.{table}]\nkeys = [\"{hash}\"]"
    )?;
    Ok(())
}
