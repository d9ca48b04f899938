//! `tailwise key`

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use serde_json::json;
use tailwise_config::{KeyHash, new_key};
use tailwise_core::parse_duration;

use crate::admin::{Target, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new key, and the lines with its hash for a config file
    New {
        /// The tenant's name in those lines
        #[arg(default_value = "example")]
        tenant: String,
    },
    /// Make a key in a running gateway, and print it this once
    Create {
        /// One that `tailwise tenant set` has made
        tenant: String,
        /// What the key is for
        #[arg(long)]
        name: Option<String>,
        /// How long it is valid, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        expires_in: Option<Duration>,
        #[arg(long, default_value = "key")]
        format: Format,
        #[command(flatten)]
        target: Target,
    },
    /// Print a tenant's keys, without the keys themselves, as a JSON array
    List {
        tenant: String,
        #[command(flatten)]
        target: Target,
    },
    /// Revoke a key, for good
    Revoke {
        tenant: String,
        id: String,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Key,
    Json,
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::New { tenant } => print_for_config(tenant),
        Command::Create { tenant, name, expires_in, format, target } => {
            let now = UNIX_EPOCH.elapsed()?;
            let expires_at = expires_in.map(|span| now.saturating_add(span).as_secs());
            let body = json!({"name": name, "expires_at": expires_at}).to_string();
            let made = target.connect()?.send("POST", &["tenants", &tenant, "keys"], &body)?;
            if let Format::Json = format {
                return print_json(&made);
            }
            let (id, key) = made["id"].as_str().zip(made["key"].as_str()).context("no key came")?;
            eprintln!("Its id is {id}. The key cannot be shown again.");
            Ok(writeln!(std::io::stdout(), "{key}")?)
        }
        Command::List { tenant, target } => print_json(&target.connect()?.all_pages(
            &["tenants", &tenant, "keys"],
            "keys",
            "after",
        )?),
        Command::Revoke { tenant, id, target } => {
            target.connect()?.send("DELETE", &["tenants", &tenant, "keys", &id], "").map(drop)
        }
    }
}

fn print_for_config(tenant: String) -> anyhow::Result<()> {
    ensure!(
        tailwise_config::is_name(&tenant),
        "use 1 to 256 printable characters for a tenant's name"
    );
    let key = new_key().map_err(|cause| anyhow!(cause))?;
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
