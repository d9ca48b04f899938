//! The dashboard: one page that holds its own style and script, and may run no other.

use std::sync::LazyLock;

use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("dashboard/style.css");
const SCRIPT: &str = concat!(
    include_str!("dashboard/dom.js"),
    include_str!("dashboard/format.js"),
    include_str!("dashboard/parts.js"),
    include_str!("dashboard/api.js"),
    include_str!("dashboard/actions.js"),
    include_str!("dashboard/charts.js"),
    include_str!("dashboard/overview.js"),
    include_str!("dashboard/capacity.js"),
    include_str!("dashboard/backends.js"),
    include_str!("dashboard/requests.js"),
    include_str!("dashboard/tenants.js"),
    include_str!("dashboard/keys.js"),
    include_str!("dashboard/experiments.js"),
    include_str!("dashboard/rollout.js"),
    include_str!("dashboard/events.js"),
    include_str!("dashboard/main.js"),
);

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("dashboard/page.html").replace("/*style*/", STYLE).replace("/*script*/", SCRIPT)
});

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|it| BASE64_STANDARD.encode(Sha256::digest(it)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'"
    )
});

/// It holds no figures, so it also goes out with a 401, and then asks for the token.
pub(crate) fn page(status: StatusCode) -> Response {
    let headers = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (CACHE_CONTROL, "no-cache"),
    ];
    (status, headers, PAGE.as_str()).into_response()
}
