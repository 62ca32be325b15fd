//! Runs one of the seven tools. The host checks the policy, translates the path and filters the environment, and the agent
//! does the rest.

use std::path::{Path, PathBuf};

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Call, Environment, Finished, ToolRequest};
use vmtool_protocol::tool::{BashArgs, ToolCall, ToolResult};
use vmtool_settings::Settings;
use vmtool_settings::workdir::Caller;
use vmtool_store::audit::{CallOutcome, CallRecord};
use vmtool_trace::OrTrace;
use vmtool_vmm::control::RefuseHolding;

use super::call::{self, Access, BLOCKED_EXIT_CODE, CallContext};
use super::denials::DenialScope;
use super::error::SessionError;
use crate::vm::{Vm, VmError, new_call};

/// Runs a session's tool calls.
#[derive(Default)]
pub struct ToolRunner {
    /// Held by write and edit. It is fair, so they take effect in the order in which they were called.
    write_order: Mutex<()>,
}

impl ToolRunner {
    /// Runs `tool`, and logs the call and its outcome.
    pub async fn call(
        &self,
        context: &CallContext,
        caller: Caller,
        tool: ToolCall,
        cancel: &CancellationToken,
    ) -> Result<ToolResult, SessionError> {
        let mut record = context.log_call(tool.name(), serde_json::json!(tool)["args"].take(), &[]);
        let result = self.run(context, caller, tool, cancel, &mut record).await?;
        record.exit_code = result.exit_code;
        record.result_bytes = result.size() as u64;
        if record.outcome != CallOutcome::Blocked {
            record.outcome = match &result {
                ToolResult { timed_out: true, .. } => CallOutcome::TimedOut,
                ToolResult { is_error: false, .. } => CallOutcome::Ok,
                _ if cancel.is_cancelled() => CallOutcome::Aborted,
                _ => CallOutcome::Error,
            };
        }
        Ok(result)
    }

    async fn run(
        &self,
        context: &CallContext,
        caller: Caller,
        mut tool: ToolCall,
        cancel: &CancellationToken,
        record: &mut CallRecord<'_>,
    ) -> Result<ToolResult, SessionError> {
        let target = match context.settings.paths().to_guest(tool.path()) {
            Ok(target) => target,
            Err(error) => return Ok(ToolResult::error(error.to_string())),
        };
        let access = match tool {
            ToolCall::Bash(_) => Access::Execute,
            ToolCall::Write(_) | ToolCall::Edit(_) => Access::Write,
            _ => Access::Read,
        };
        let verdict = match &tool {
            ToolCall::Bash(args) => context.settings.policy().check_command(&args.command),
            _ => context.settings.policy().check_path(tool.name(), &context.settings.paths().forms_of(&target)),
        };
        if let Err(blocked) = verdict {
            let exit_code = (access == Access::Execute).then_some(BLOCKED_EXIT_CODE);
            return Ok(ToolResult { exit_code, ..ToolResult::error(call::record_blocked(blocked, record)) });
        }
        let (text, timeout) = match &mut tool {
            ToolCall::Bash(BashArgs { command, timeout }) => {
                *timeout = match context.timeout(*timeout) {
                    Ok(limit) => limit,
                    Err(error) => return Ok(ToolResult::error(error.to_string())),
                };
                (command.as_str(), *timeout)
            }
            _ => (target.as_str(), None),
        };
        let _in_order =
            if access == Access::Write { cancel.run_until_cancelled(self.write_order.lock()).await } else { None };
        let Some(active) = context.begin(record, caller, access, text, cancel).await? else {
            return Ok(ToolResult::error("Operation aborted"));
        };

        // These tools make one change, so a refusal leaves no half result, and the model can ask for an approval.
        let unheld = if access == Access::Write { holdable_host_path(&context.settings, &target) } else { None };
        if unheld.is_some() {
            active.vm.ask_vmm(RefuseHolding(unheld.clone())).await?;
        }
        let is_search = matches!(tool, ToolCall::Grep(_));
        let call = new_call();
        let finished = match tool {
            ToolCall::Bash(args) => {
                let request =
                    active.vm.agent.bash(call, active.process_context(None, Environment::new(), None, None), args);
                active.vm.supervise(call, timeout, cancel, request).await
            }
            tool => {
                let result = ask_file_tools(&active.vm, call, ToolRequest::Run { call, target, tool }, cancel).await;
                result.map(|result| Finished { result, resources: Default::default() })
            }
        };
        if unheld.is_some() {
            // If this fails, the VM has gone.
            active.vm.ask_vmm(RefuseHolding(None)).await.ok_or_trace("let changes be held again");
        }
        let Finished { mut result, resources } = finished?;
        let scope = match access {
            Access::Execute => DenialScope::Command,
            _ if result.is_error => DenialScope::FailedTool,
            Access::Write => DenialScope::Write,
            _ if is_search => DenialScope::Search,
            _ => DenialScope::None,
        };
        if result.is_error {
            record.outcome = CallOutcome::Error;
        }
        for note in active.end(resources, scope, record).await {
            result.append_paragraph(&note);
        }
        Ok(result)
    }
}

/// Sends `request` on one of the VM's tool streams, and returns its result.
pub async fn ask_file_tools(
    vm: &Vm,
    call: Call,
    request: ToolRequest,
    cancel: &CancellationToken,
) -> Result<ToolResult, VmError> {
    let Some(slot) = cancel.run_until_cancelled(vm.tool_streams.reserve()).await else {
        return Ok(ToolResult::error("Operation aborted"));
    };
    vm.supervise(call, None, cancel, slot.call(&vm.agent, vm.offer_stream(), request)).await
}

/// Returns the host path for a tool's guest path, if a change to it could be held.
fn holdable_host_path(settings: &Settings, target: &str) -> Option<PathBuf> {
    let relative = Path::new(target).strip_prefix(settings.workdir(Caller::Session)).ok()?;
    settings.guard().holds_changes().then(|| settings.workspace().join(relative))
}
