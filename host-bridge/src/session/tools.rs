//! The seven tools. The host only translates the path and filters the environment; the agent does the rest.

use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Environment, Finished};
use vmtool_protocol::tool::{BashArgs, ToolCall, ToolResult};

use super::{Session, SessionError};
use crate::vm::new_call;

impl Session {
    /// `env` is the environment to filter for bash, instead of our own.
    pub async fn call_tool(
        &self,
        mut tool: ToolCall,
        env: Option<&Environment>,
        cancel: &CancellationToken,
    ) -> Result<ToolResult, SessionError> {
        let target = match self.settings.paths.to_guest(tool.path()) {
            Ok(target) => target,
            Err(error) => return Ok(ToolResult::error(error.to_string())),
        };
        let (mut mentions, mut timeout) = (target.clone(), None);
        if let ToolCall::Bash(BashArgs { command, timeout: given }) = &mut tool {
            match self.timeout(*given) {
                Ok(limit) => (mentions, timeout, *given) = (command.clone(), limit, limit),
                Err(error) => return Ok(ToolResult::error(error.to_string())),
            }
        }
        let is_mutation = matches!(tool, ToolCall::Write(_) | ToolCall::Edit(_));
        let _turn = if is_mutation { cancel.run_until_cancelled(self.mutation_turn.lock()).await } else { None };
        let Some(lease) = self.lease(&mentions, cancel).await? else {
            return Ok(ToolResult::error("Operation aborted"));
        };

        let (agent, call) = (&lease.vm.agent, new_call());
        let request = async {
            let result = match tool {
                ToolCall::Bash(args) => return agent.bash(call, self.environment(env), args).await,
                ToolCall::Read(args) => agent.read(call, target, args).await,
                ToolCall::Write(args) => agent.write(call, target, args).await,
                ToolCall::Edit(args) => agent.edit(call, target, args).await,
                ToolCall::Grep(args) => agent.grep(call, target, args).await,
                ToolCall::Find(args) => agent.find(call, target, args).await,
                ToolCall::Ls(args) => agent.ls(call, target, args).await,
            };
            result.map(|result| Finished { result, ran_out_of_memory: false })
        };
        let Finished { mut result, ran_out_of_memory } = lease.vm.supervise(call, timeout, cancel, request).await?;
        for note in self.conclude(lease, ran_out_of_memory).await {
            result.append_paragraph(&note);
        }
        Ok(result)
    }
}
