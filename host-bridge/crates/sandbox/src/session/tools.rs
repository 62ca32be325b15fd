//! The seven tools. The host checks the policy, translates the path and filters the environment; the agent does the rest.

use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Environment, Finished};
use vmtool_protocol::tool::{BashArgs, ToolCall, ToolResult};
use vmtool_store::audit::Entry;

use super::command::BLOCKED;
use super::lease::Reach;
use super::{Audience, Session, SessionError};
use crate::vm::new_call;

impl Session {
    pub async fn call_tool(&self, tool: ToolCall, cancel: &CancellationToken) -> Result<ToolResult, SessionError> {
        let redactor = self.redactor(&[]);
        let mut entry = self.audit.begin(tool.name(), serde_json::json!(tool)["args"].take(), redactor);
        let result = self.carry_out(tool, cancel, &mut entry).await?;
        (entry.exit_code, entry.result_bytes) = (result.exit_code, result.size() as u64);
        if entry.outcome != "blocked" {
            entry.outcome = match &result {
                ToolResult { timed_out: true, .. } => "timed-out",
                ToolResult { is_error: false, .. } => "ok",
                _ if cancel.is_cancelled() => "aborted",
                _ => "error",
            };
        }
        Ok(result)
    }

    async fn carry_out(
        &self,
        mut tool: ToolCall,
        cancel: &CancellationToken,
        entry: &mut Entry<'_>,
    ) -> Result<ToolResult, SessionError> {
        let target = match self.settings.paths.to_guest(tool.path()) {
            Ok(target) => target,
            Err(error) => return Ok(ToolResult::error(error.to_string())),
        };
        let verdict = match &tool {
            ToolCall::Bash(args) => self.settings.policy.check_command(&args.command),
            _ => self.settings.policy.check_path(tool.name(), &target),
        };
        if let Err(blocked) = verdict {
            let exit_code = matches!(tool, ToolCall::Bash(_)).then_some(BLOCKED);
            return Ok(ToolResult { exit_code, ..ToolResult::error(Self::block(&blocked, entry)) });
        }
        let (mut mentions, mut timeout) = (target.clone(), None);
        if let ToolCall::Bash(BashArgs { command, timeout: given }) = &mut tool {
            match self.timeout(*given) {
                Ok(limit) => (mentions, timeout, *given) = (command.clone(), limit, limit),
                Err(error) => return Ok(ToolResult::error(error.to_string())),
            }
        }
        let is_mutation = matches!(tool, ToolCall::Write(_) | ToolCall::Edit(_));
        let _turn = if is_mutation { cancel.run_until_cancelled(self.mutation_turn.lock()).await } else { None };
        let reach = match tool {
            ToolCall::Bash(_) => Reach::Runs,
            _ if is_mutation => Reach::Writes,
            _ => Reach::Reads,
        };
        let Some(lease) = self.lease(entry, reach, &mentions, cancel).await? else {
            return Ok(ToolResult::error("Operation aborted"));
        };

        let (agent, call, name) = (&lease.vm.agent, new_call(), tool.name());
        let request = async {
            let result = match tool {
                ToolCall::Bash(args) => {
                    return agent.bash(call, self.environment(&lease.vm, None, Environment::new()), args).await;
                }
                ToolCall::Read(args) => agent.read(call, target, args).await,
                ToolCall::Write(args) => agent.write(call, target, args).await,
                ToolCall::Edit(args) => agent.edit(call, target, args).await,
                ToolCall::Grep(args) => agent.grep(call, target, args).await,
                ToolCall::Find(args) => agent.find(call, target, args).await,
                ToolCall::Ls(args) => agent.ls(call, target, args).await,
            };
            result.map(|result| Finished { result, aftermath: Default::default() })
        };
        let Finished { mut result, aftermath } = lease.vm.supervise(call, timeout, cancel, request).await?;
        let audience = match name {
            "bash" => Audience::Command,
            _ if result.is_error => Audience::FailedTool,
            "grep" => Audience::Search,
            _ => Audience::Nobody,
        };
        for note in self.conclude(lease, aftermath, audience, entry).await {
            result.append_paragraph(&note);
        }
        Ok(result)
    }
}
