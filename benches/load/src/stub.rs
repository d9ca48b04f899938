//! An engine that does no work: it searches a request for its script, and never parses it.

use std::net::Ipv4Addr;
use std::time::Duration;

use memchr::memmem;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::script::{Script, WORD};
use crate::wire::Wire;

const BACKLOG: u32 = 4096;
const MODELS: &str = r#"{"object":"list","data":[{"id":"stub","object":"model","created":1,"owned_by":"vllm","max_model_len":100000000}]}"#;
const FACTS: &str = r#"{"version":"0.11.0","model_path":"stub","served_model_name":"stub"}"#;
const ENVELOPE: &str =
    r#""id":"chatcmpl-0123456789abcdef0123456789abcdef","created":1,"model":"stub""#;
const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

pub async fn serve(ports: &[u16]) -> anyhow::Result<()> {
    let mut listeners = JoinSet::new();
    for &port in ports {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        listeners.spawn(accept(socket.listen(BACKLOG)?));
    }
    while let Some(ended) = listeners.join_next().await {
        ended??;
    }
    Ok(())
}

async fn accept(listener: TcpListener) -> anyhow::Result<()> {
    loop {
        let (socket, _) = listener.accept().await?;
        tokio::spawn(async { converse(Wire::new(socket)?).await });
    }
}

async fn converse(mut wire: Wire) -> anyhow::Result<()> {
    loop {
        let head = wire.head().await?;
        let body = wire.body(&head).await?;
        match head.subject() {
            "/v1/chat/completions" => chat(&mut wire, &body).await?,
            "/v1/models" => page(&mut wire, "200 OK", MODELS).await?,
            "/health" | "/version" | "/get_server_info" | "/get_model_info" => {
                page(&mut wire, "200 OK", FACTS).await?;
            }
            _ => page(&mut wire, "404 Not Found", "{}").await?,
        }
        if head.closes() {
            return Ok(());
        }
    }
}

async fn page(wire: &mut Wire, status: &str, json: &str) -> anyhow::Result<()> {
    let length = json.len();
    let reply = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{json}"
    );
    wire.write(reply.as_bytes()).await
}

async fn chat(wire: &mut Wire, body: &[u8]) -> anyhow::Result<()> {
    let has = |text: &str| memmem::find(body, text.as_bytes()).is_some();
    let Some(script) = Script::find(body) else {
        return page(wire, "400 Bad Request", r#"{"error":{"message":"no script"}}"#).await;
    };
    if has(r#""stream":true"#) {
        return stream(wire, script, has(r#""include_usage":true"#)).await;
    }
    if script.gap_ms > 0 {
        sleep(gap(script) * script.chunks.saturating_sub(1) as u32).await;
    }
    let text = WORD.repeat(script.output_tokens());
    let message = format!(r#""message":{{"role":"assistant","content":"{text}"}}"#);
    let (choices, usage) = (choices(&message, r#""length""#), usage(script));
    let reply = format!(r#"{{{ENVELOPE},"object":"chat.completion",{choices},{usage}}}"#);
    page(wire, "200 OK", &reply).await
}

/// With no gap, the whole stream is one write.
async fn stream(wire: &mut Wire, script: Script, with_usage: bool) -> anyhow::Result<()> {
    let delta = format!(r#""delta":{{"content":"{}"}}"#, WORD.repeat(script.chunk_tokens));
    let token = chunk(&choices(&delta, "null"));
    let mut unsent = STREAM_HEAD.to_owned();
    for index in 0..script.chunks {
        if index > 0 && script.gap_ms > 0 {
            wire.write(unsent.as_bytes()).await?;
            unsent.clear();
            sleep(gap(script)).await;
        }
        unsent += &token;
    }
    unsent += &chunk(&choices(r#""delta":{}"#, r#""length""#));
    if with_usage {
        unsent += &chunk(&format!(r#""choices":[],{}"#, usage(script)));
    }
    unsent += &event("[DONE]");
    unsent += "0\r\n\r\n";
    wire.write(unsent.as_bytes()).await
}

fn gap(script: Script) -> Duration {
    Duration::from_millis(script.gap_ms as u64)
}

fn choices(content: &str, finish_reason: &str) -> String {
    format!(
        r#""choices":[{{"index":0,{content},"logprobs":null,"finish_reason":{finish_reason}}}]"#
    )
}

fn usage(script: Script) -> String {
    let (prompt, output) = (script.prompt_tokens, script.output_tokens());
    let total = prompt + output;
    format!(
        r#""usage":{{"prompt_tokens":{prompt},"completion_tokens":{output},"total_tokens":{total}}}"#
    )
}

fn chunk(fields: &str) -> String {
    event(&format!(r#"{{{ENVELOPE},"object":"chat.completion.chunk",{fields}}}"#))
}

fn event(data: &str) -> String {
    format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + "data: \n\n".len())
}
