//! Looks up the DNS names that stand for many backends.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tailwise_config::{Addresses, Config, Group};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// The addresses of the names that resolve, and why each other name does not.
pub async fn resolve(config: &Config) -> (Addresses, Vec<(String, String)>) {
    let hosts: BTreeSet<_> = config.groups.iter().filter_map(Group::host).collect();
    let (mut addresses, mut failures) = (Addresses::new(), Vec::new());
    for (host, found) in hosts.iter().zip(join_all(hosts.iter().map(|host| look_up(host))).await) {
        match found {
            Ok(found) => _ = addresses.insert(host.to_string(), found),
            Err(cause) => failures.push((host.to_string(), cause)),
        }
    }
    (addresses, failures)
}

/// A name that does not resolve keeps its members, since it may be DNS that is down and not they.
pub(super) async fn refresh(
    config: &Config,
    before: &Addresses,
    failing: &mut HashSet<String>,
) -> Addresses {
    let (mut addresses, failures) = resolve(config).await;
    failing.retain(|host| failures.iter().any(|(failed, _)| failed == host));
    for (host, cause) in failures {
        if failing.insert(host.clone()) {
            tracing::warn!(host, cause, "the name does not resolve; its members stay as they are");
        }
        addresses.insert(host.clone(), before.get(&host).cloned().unwrap_or_default());
    }
    addresses
}

async fn look_up(host: &str) -> Result<BTreeSet<IpAddr>, String> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host, 0))).await;
    let found = found.map_err(|_| format!("no answer within {LOOKUP_TIMEOUT:?}"))?;
    // A server with both kinds of address would otherwise count twice.
    let (v4, v6): (BTreeSet<_>, _) = found
        .map_err(|error| error.to_string())?
        .map(|address| address.ip())
        .partition(IpAddr::is_ipv4);
    Ok(if v4.is_empty() { v6 } else { v4 })
}
