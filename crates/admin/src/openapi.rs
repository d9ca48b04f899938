//! The OpenAPI document. Its paths and schemas are derived from the routes and their types; this
//! file adds what holds for all of them.

use std::collections::BTreeMap;

use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder, Schema};
use utoipa::{OpenApi, PartialSchema, ToSchema};

#[derive(OpenApi)]
#[openapi(
    info(title = "Tailwise admin API", version = "1"),
    components(schemas(Error)),
    security(("token" = []), ())
)]
pub(crate) struct Document;

/// An error, in OpenAI's shape.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what the protocol crate writes")]
struct Error {
    error: ErrorDetail,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what the protocol crate writes")]
struct ErrorDetail {
    message: String,
    r#type: String,
    param: Option<String>,
    code: String,
}

/// The keys of a [backends.NAME] table except tls, and models.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what the config crate reads")]
pub(crate) struct NewBackend {
    url: String,
    /// The key itself; env: and file: are refused.
    api_key: Option<String>,
    engine: Option<String>,
    #[schema(minimum = 1)]
    slots: Option<u32>,
    #[schema(minimum = 1)]
    context: Option<u32>,
    #[schema(minimum = 1)]
    kv_tokens: Option<u32>,
    labels: Option<BTreeMap<String, String>>,
    #[schema(minimum = 0)]
    cost_per_hour: Option<f64>,
    /// A duration, such as "10m".
    sleep_after: Option<String>,
    /// The models with a list of backends that it joins: from the public name to the backend's own,
    /// or to an object with model and context.
    models: Option<BTreeMap<String, serde_json::Value>>,
}

pub(crate) fn finish(mut document: openapi::OpenApi) -> openapi::OpenApi {
    let json = Content::new(Some(Ref::from_schema_name(Error::name())));
    let error =
        ResponseBuilder::new().description("An error.").content("application/json", json).build();
    for item in document.paths.paths.values_mut() {
        for operation in
            [&mut item.get, &mut item.post, &mut item.put, &mut item.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), error.clone().into());
        }
    }
    let token = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).description(Some(
        "The config's admin.token, for every request. With tenants and no such key: the file \
         admin.token in the data folder, for all but GET.",
    ));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(token.build()));
    components.schemas.values_mut().for_each(require_every_property);
    components.schemas.insert(NewBackend::name().into(), NewBackend::schema());
    document
}

/// A reply has every field, with null for what is not known. utoipa takes those to be optional.
fn require_every_property(schema: &mut RefOr<Schema>) {
    match schema {
        RefOr::T(Schema::Object(object)) => {
            object.required = object.properties.keys().cloned().collect()
        }
        RefOr::T(Schema::AllOf(parts)) => parts.items.iter_mut().for_each(require_every_property),
        _ => {}
    }
}
