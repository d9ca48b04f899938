use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use http::Uri;

use crate::values::Spelt;

/// Where a backend listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendUrl {
    pub tls: bool,
    /// A name or an IP address, without brackets.
    pub host: String,
    /// Which of the host's addresses it is, if discovery found it.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The value of the `Host` header.
    pub authority: String,
    /// What comes before `/v1`: empty, or a path that does not end in `/`.
    pub base_path: String,
    /// Routes follow the base path with no `/v1` between. Parsing sets it for a path that does not
    /// end in `/v1`, and validating a backend clears it unless that is a hosted API.
    pub omits_v1: bool,
    /// Sent with every request. It may hold a key, so it is never shown.
    pub query: Option<String>,
}

impl BackendUrl {
    /// The path and query for a route such as `/v1/models`.
    pub fn target(&self, route: &str) -> String {
        let route = route.strip_prefix("/v1").filter(|_| self.omits_v1).unwrap_or(route);
        match &self.query {
            Some(query) => format!("{}{route}?{query}", self.base_path),
            None => format!("{}{route}", self.base_path),
        }
    }

    pub fn short_name(&self) -> String {
        match self.address {
            Some(address) => format!("{}{}", SocketAddr::new(address, self.port), self.base_path),
            None => format!("{}{}", self.authority, self.base_path),
        }
    }
}

impl FromStr for BackendUrl {
    type Err = String;

    // No message repeats the URL, which may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "write a URL such as \"http://gpu1:8000\", with http:// or https://";
        let uri: Uri = text.trim().parse().map_err(|_| malformed())?;
        let tls = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(malformed().into()),
        };
        let authority = uri
            .authority()
            .filter(|authority| !authority.host().is_empty())
            .ok_or_else(malformed)?;
        if authority.as_str().contains('@') {
            return Err("a URL takes no password; give a key as api_key".into());
        }
        let port = match authority.port_u16() {
            None if authority.as_str() == authority.host() => [80, 443][usize::from(tls)],
            None | Some(0) => return Err("the URL's port must be from 1 to 65535".into()),
            Some(port) => port,
        };
        let path = uri.path().trim_end_matches('/');
        Ok(Self {
            tls,
            host: authority.host().trim_matches(['[', ']']).to_ascii_lowercase(),
            address: None,
            port,
            authority: authority.as_str().to_ascii_lowercase(),
            base_path: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
            omits_v1: !path.is_empty() && !path.ends_with("/v1"),
            query: uri.query().map(str::to_owned),
        })
    }
}

impl Spelt for BackendUrl {
    const EXPECTED: &str = "a URL in quotes, such as \"http://gpu1:8000\"";

    fn read(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for BackendUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.short_name())
    }
}
