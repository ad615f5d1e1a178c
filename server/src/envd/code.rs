//! The code interpreter's API, which the SDKs look for at a sandbox's port 49999.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use cinderbox_sandbox::{Cell, Command, Interpreter};
use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::code_events;
use crate::http::{self, Failure, Reply, Request, Result};
use crate::running::RunningSandbox;

const MAX_EXECUTE: usize = 16 << 20;
const MAX_NEW_CONTEXT: usize = 64 << 10;

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

/// Answers a request that came with a token of the sandbox `running`.
pub async fn handle(request: Request, running: Arc<RunningSandbox>) -> Reply {
    route(request, &running).await.unwrap_or_else(|failure| failure.reply())
}

async fn route(request: Request, running: &RunningSandbox) -> Result<Reply> {
    let uri = request.uri().clone();
    let segments: Vec<_> = uri.path().split('/').skip(1).collect();
    let ok = StatusCode::OK;
    match (request.method().clone(), &segments[..]) {
        (Method::POST, ["execute"]) => execute(request, running).await,
        (Method::GET, ["health"]) => call(running, Interpreter::contexts).await.map(|_| http::json(ok, &"OK")),
        (Method::GET, ["contexts"]) => Ok(http::json(ok, &call(running, Interpreter::contexts).await?)),
        (Method::POST, ["contexts"]) => {
            let NewContext { language, cwd } = read_json(request, MAX_NEW_CONTEXT).await?;
            let create = move |it: &Interpreter| it.create_context(language.as_deref(), cwd.as_deref());
            Ok(http::json(ok, &call(running, create).await?))
        }
        (Method::POST, &["contexts", id, "restart"]) => {
            let id = id.to_owned();
            Ok(http::json(ok, &call(running, move |it| it.restart_context(&id)).await?))
        }
        (Method::DELETE, &["contexts", id]) => {
            let id = id.to_owned();
            Ok(http::json(ok, &call(running, move |it| it.remove_context(&id)).await?))
        }
        (method, _) => {
            Err(Failure::not_found(format!("the interpreter has no route {method:.20} {:.200}", uri.path())))
        }
    }
}

async fn execute(request: Request, running: &RunningSandbox) -> Result<Reply> {
    let place = running.envd.executions.try_enter("executions of code")?;
    let Execute { code, context_id, language, env_vars } = read_json(request, MAX_EXECUTE).await?;
    let (env, timeout) = (env_vars.unwrap_or_default(), running.command_timeout);
    let cell = Cell { code, context: context_id, language, env, timeout };
    let (sandbox, defaults, began) = (running.sandbox.clone(), defaults(running), SystemTime::now());
    let execution = running.envd.code_calls.run(move || sandbox.run_code(&defaults, &cell)).await?;
    let body = code_events::body(execution, running, began, place)?;
    Ok(http::reply(StatusCode::OK, "application/x-ndjson", body))
}

async fn call<T: Send + 'static>(
    running: &RunningSandbox,
    call: impl FnOnce(&Interpreter) -> cinderbox_sandbox::Result<T> + Send + 'static,
) -> Result<T> {
    let (sandbox, defaults) = (running.sandbox.clone(), defaults(running));
    running.envd.code_calls.run(move || call(&sandbox.interpreter(&defaults)?)).await
}

fn defaults(running: &RunningSandbox) -> Command {
    code_defaults(running.user.as_deref(), running.workdir.as_deref(), &running.env)
}

/// Code gets the user, folder and variables that a command would.
pub fn code_defaults(user: Option<&str>, workdir: Option<&str>, env: &BTreeMap<String, String>) -> Command {
    let mut command = Command::default();
    let login = user.into_iter().flat_map(|user| ["USER", "LOGNAME"].map(|name| (name.into(), user.into())));
    command.env = login.chain(env.iter().map(|(name, value)| (name.into(), value.into()))).collect();
    (command.user, command.workdir) = (user.map(Into::into), workdir.map(Into::into));
    command
}

/// No body stands for an empty object.
async fn read_json<T: DeserializeOwned>(request: Request, limit: usize) -> Result<T> {
    let body = http::read_body(request.into_body(), limit).await?;
    serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|error| Failure::invalid(format!("the request is wrong: {:.300}", error.to_string())))
}
