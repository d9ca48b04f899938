//! Chat completions and completions. Each face writes its own; tool calls are added here.

use serde_json::{Value, json};

use super::{Api, tool_call};
use crate::call::{self, Call};
use crate::face::Face;
use crate::fault::Fault;
use crate::job::Job;
use crate::pacer::Progress;

pub(crate) struct Completions;

fn whole_call(job: &Job, tool: &str, arguments: &str) -> Value {
    tool_call(&job.call_id().into(), &tool.into(), arguments)
}

fn call_chunk(face: &dyn Face, job: &Job, mut call: Value) -> Value {
    call["index"] = 0.into();
    let mut chunk = face.text_chunk(job, "");
    chunk["choices"][0]["delta"]["tool_calls"] = json!([call]);
    chunk
}

impl Api for Completions {
    fn read(&self, _face: &dyn Face, body: &[u8]) -> Result<Call, Fault> {
        call::parse(body)
    }

    fn whole_reply(&self, face: &dyn Face, job: &Job, done: &Progress) -> Value {
        let mut reply = face.whole_reply(job, done);
        if let Some(tool) = job.tool() {
            let calls = [whole_call(job, tool, &job.text())];
            reply["choices"][0]["message"] =
                json!({"role": "assistant", "content": null, "tool_calls": calls});
        }
        reply
    }

    fn opening(&self, face: &dyn Face, job: &Job, _progress: &Progress) -> Vec<Value> {
        let role = face.role_chunk(job).filter(|_| job.is_chat);
        let name = job.tool().filter(|_| !face.http_behaviour().holds_tool_calls);
        let name = name.map(|tool| call_chunk(face, job, whole_call(job, tool, "")));
        role.into_iter().chain(name).collect()
    }

    fn delta(&self, face: &dyn Face, job: &Job, text: &str) -> Value {
        match job.tool() {
            None => face.text_chunk(job, text),
            Some(tool) if face.http_behaviour().holds_tool_calls => {
                call_chunk(face, job, whole_call(job, tool, text))
            }
            Some(_) => call_chunk(face, job, json!({"function": {"arguments": text}})),
        }
    }

    fn closing(&self, face: &dyn Face, job: &Job, last: &str, done: &Progress) -> Vec<Value> {
        if job.tool().is_none() {
            return face.closing_chunks(job, last, done);
        }
        // The last arguments take the place of the last text.
        let no_text = face.text_chunk(job, "");
        let rest = face.closing_chunks(job, "", done).into_iter().filter(|chunk| *chunk != no_text);
        [self.delta(face, job, last)].into_iter().chain(rest).collect()
    }

    fn frame(&self, _face: &dyn Face, chunk: Value, _nth: u32) -> String {
        format!("data: {chunk}\n\n")
    }

    fn failure(&self, error: Value) -> Vec<Value> {
        vec![error]
    }

    fn terminator(&self) -> &'static str {
        "data: [DONE]\n\n"
    }
}
