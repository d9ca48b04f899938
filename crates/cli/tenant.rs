//! `tailwise tenant`: the tenants of a running gateway.

use crate::admin::{Target, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a tenant, or replace all of its settings
    Set {
        name: String,
        /// The keys of a [tenants.NAME] table without keys, such as {"max_concurrency": 8}, or {}
        json: String,
    },
    /// Remove a tenant, and end its keys for good
    Remove { name: String },
    /// Print every tenant, as a JSON array
    List,
    /// Print a tenant's settings, use and budget, as JSON
    Show { name: String },
}

pub fn run(Args { command, target }: Args) -> anyhow::Result<()> {
    let gateway = target.connect()?;
    match command {
        Command::Set { name, json } => {
            print_json(&gateway.send("PUT", &["tenants", &name], &json)?)?;
            if gateway.send("GET", &["config"], "").is_ok_and(|config| config["auth"] == "none") {
                eprintln!(
                    "note: requests without a key are still served; auth = \"keys\" ends that"
                );
            }
            Ok(())
        }
        Command::Remove { name } => gateway.send("DELETE", &["tenants", &name], "").map(drop),
        Command::List => print_json(&gateway.all_pages(&["tenants"], "tenants", "after")?),
        Command::Show { name } => print_json(&gateway.send("GET", &["tenants", &name], "")?),
    }
}
