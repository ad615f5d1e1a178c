//! What a model is offered, and the way from its call to the work.

use std::sync::Arc;
use std::time::Duration;

use cinderbox_sandbox::Result;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::code::RunCode;
use super::files::{Edit, List, Read, Write};
use super::invalid;
use super::run::{Interest, Run};
use super::state::State;
use crate::http::blocking;

const INSTRUCTIONS: &str = "These tools work in one Linux virtual machine. Its files and background processes last \
    from call to call, until the connection ends. It reaches only the hosts that the user has allowed. If the user gave \
    it a workspace, /workspace is a copy: its changes and commits go to the user when the connection ends.";

#[derive(Clone)]
pub struct Tools {
    pub state: Arc<State>,
    pub timeout: Option<Duration>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// The checkpoint's name
    name: String,
}

// Some clients refuse a schema without `properties`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("properties" = {}))]
struct Nothing {}

fn tools() -> Vec<Tool> {
    fn tool<Arguments: JsonSchema + 'static>(name: &'static str, description: &'static str) -> Tool {
        Tool::new(name, description, JsonObject::new()).with_input_schema::<Arguments>()
    }
    let reads = || ToolAnnotations::new().read_only(true);
    vec![
        tool::<Run>(
            "run",
            "Run a shell command in the sandbox, and get its exit status and output. Each call has a new shell. \
             Long output loses its middle. Start a server in the background, with its output sent to a file.",
        ),
        tool::<RunCode>(
            "run_code",
            "Run code in the sandbox as in a notebook: variables and imports last from call to call. You get its \
             output, the value of its last expression, and any plots as images.",
        ),
        tool::<Read>("read_file", "Read a file in the sandbox, 48 KiB at a time. A PNG or JPEG comes as an image.")
            .annotate(reads()),
        tool::<Write>("write_file", "Create or replace a file in the sandbox. Missing folders are created."),
        tool::<Edit>(
            "edit_file",
            "Replace a part of a text file in the sandbox. `old_text` must be in it exactly once, unless \
             `replace_all` is set.",
        ),
        tool::<List>("list_files", "List a folder in the sandbox.").annotate(reads()),
        tool::<Named>(
            "checkpoint",
            "Save the sandbox's files, memory and running processes under a name, in place of any checkpoint that \
             has it. The sandbox goes on.",
        ),
        tool::<Named>("roll_back", "Return the sandbox to a checkpoint. All that happened in it since is lost."),
        tool::<Nothing>("reset", "Throw the sandbox away, so that the next call gets a fresh one. Checkpoints stay."),
    ]
}

impl Tools {
    fn call(&self, tool: &str, arguments: JsonObject, interest: &Interest) -> Result<CallToolResult> {
        let state = &self.state;
        let text = match tool {
            "run" => {
                let run: Run = parse(arguments)?;
                return state.with_sandbox(|sandbox| run.perform(sandbox, self.timeout, interest));
            }
            "run_code" => {
                let run: RunCode = parse(arguments)?;
                return state.with_sandbox(|sandbox| run.perform(sandbox, self.timeout, interest));
            }
            "read_file" => {
                let read: Read = parse(arguments)?;
                return state.with_sandbox(|sandbox| read.perform(sandbox, interest));
            }
            "write_file" => {
                let write: Write = parse(arguments)?;
                state.with_sandbox(|sandbox| interest.check().and_then(|()| write.perform(sandbox)))?
            }
            "edit_file" => {
                let edit: Edit = parse(arguments)?;
                state.with_sandbox(|sandbox| interest.check().and_then(|()| edit.perform(sandbox)))?
            }
            "list_files" => {
                let list: List = parse(arguments)?;
                state.with_sandbox(|sandbox| list.perform(sandbox))?
            }
            "checkpoint" => state.checkpoint(&parse::<Named>(arguments)?.name).map(|()| "saved".into())?,
            "roll_back" => state.roll_back(&parse::<Named>(arguments)?.name).map(|()| "rolled back".into())?,
            "reset" => parse(arguments).and_then(|Nothing {}| state.reset()).map(|()| "the sandbox is gone".into())?,
            _ => return Err(invalid("there is no such tool", "")),
        };
        Ok(CallToolResult::success(vec![ContentBlock::text(text)]))
    }
}

/// Wrong arguments are a tool's error and not the protocol's, so that the model sees it.
fn parse<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
    serde_json::from_value(arguments.into())
        .map_err(|error| invalid(format!("wrong arguments: {:.300}", error.to_string()), "see the tool's schema"))
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        let mut capabilities = ServerCapabilities::default();
        capabilities.tools = Some(Default::default());
        ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("cinderbox", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        if !tools().iter().any(|tool| tool.name == request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:.100}", request.name), None));
        }
        let (tools, interest) = (self.clone(), Arc::new(Interest::default()));
        let shared = Arc::clone(&interest);
        let work = blocking(move || tools.call(&request.name, request.arguments.unwrap_or_default(), &shared));
        let Some(result) = context.ct.run_until_cancelled(work).await else {
            blocking(move || interest.cancel()).await;
            // rmcp sends no answer to a cancelled call.
            return Err(ErrorData::internal_error("the call was cancelled", None));
        };
        Ok(result.unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.to_string())])).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tools_schema_has_properties() {
        for tool in tools() {
            assert!(tool.input_schema.get("properties").is_some_and(|it| it.is_object()), "{}", tool.name);
        }
    }
}
