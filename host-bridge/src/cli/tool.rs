//! `vmtool tool`.

use std::error::Error;
use std::io::IsTerminal;
use std::sync::Arc;

use clap::builder::PossibleValuesParser;
use tokio::io::BufReader;
use tokio_util::sync::CancellationToken;
use vmtool_base::user::User;
use vmtool_protocol::tool::{Content, ToolCall, ToolResult};
use vmtool_protocol::{frame, shape};
use vmtool_sandbox::session::Session;
use vmtool_settings::workdir::Caller;
use vmtool_settings::{Options, Placement, Purpose, Settings};

use super::link::RemoteSession;
use super::{Exit, OWN_FAILURE, TIMED_OUT, block_on, print, print_notice};
use crate::remote::{Link, Task};
use crate::serve::control_client::ControlClient;
use crate::serve::registry::Registry;

#[derive(clap::Args)]
#[command(after_help = "The exit code is 0, or 1 if the tool reports an error; for bash it is the command's. \
    It is 124 for a timeout, and 125 for vmtool's own failure.\n\nExample: vmtool tool grep '{\"pattern\": \"fn main\"}'")]
pub struct ToolArguments {
    /// The tool to call
    #[arg(value_parser = PossibleValuesParser::new(ToolCall::NAMES))]
    name: String,
    /// Its arguments as a JSON object, or - to read that from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    /// Print the whole result as JSON, with its details and any image
    #[arg(long)]
    json: bool,
    /// Use the VM of this live session, instead of starting one. `vmtool status` lists the ids
    #[arg(long, value_name = "ID", conflicts_with_all = Options::fixed_at_start(), conflicts_with = "env")]
    session: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn run(ToolArguments { name, arguments, json, session, options }: ToolArguments, user: User) -> Exit {
    let arguments = if arguments == "-" { std::io::read_to_string(std::io::stdin())? } else { arguments };
    let parsed =
        serde_json::from_str(arguments.trim_start_matches('\u{feff}')).and_then(|value| ToolCall::parse(&name, value));
    let mut tool = parsed.map_err(|error| {
        format!("bad arguments for {name}: {error}; give a JSON object, as 'vmtool tool --help' shows")
    })?;
    if let ToolCall::Bash(bash) = &mut tool {
        bash.timeout = bash.timeout.or(options.timeout());
    }
    let result = match session {
        Some(id) => {
            let socket = Registry::open(&user)?.connect(&id)?;
            block_on(async {
                let (client, _streams) = ControlClient::new(socket)?;
                Ok(client.call_tool(tool).await?)
            })?
        }
        None => match Placement::resolve(&options, user, Purpose::Session)? {
            Placement::Remote(remote) => {
                match block_on(RemoteSession::new(remote, &options)?.run(Task::Tool(tool), read_result))? {
                    Some(result) => result,
                    None => return Ok(OWN_FAILURE),
                }
            }
            Placement::Local(settings) => in_new_vm(tool, *settings)?,
        },
    };
    if json {
        print(&vmtool_base::text::escape_in_json(&serde_json::to_string(&result)?))?;
    } else if let Some(Content::Text { text }) = result.content.first() {
        let text = text.strip_suffix('\n').unwrap_or(text);
        // A program gets the exact text.
        print(&if std::io::stdout().is_terminal() { vmtool_base::text::printable(text) } else { text.to_owned() })?;
    }
    Ok(if result.timed_out { TIMED_OUT } else { result.exit_code.unwrap_or(result.is_error.into()) })
}

/// Calls a tool in a VM of its own.
pub fn in_new_vm(tool: ToolCall, settings: Settings) -> Result<ToolResult, Box<dyn Error>> {
    block_on(async {
        let session = Session::new(settings, Arc::new(print_notice)).await?;
        session.end_after(session.call_tool(Caller::Session, tool, &CancellationToken::new())).await
    })
}

/// Reads the result of a call on the remote machine. Returns `None` if vmtool has failed there, and has already said why.
async fn read_result(link: Link) -> Result<Option<ToolResult>, Box<dyn Error>> {
    let (output, answer) = tokio::io::duplex(64 << 10);
    let relay = link.relay(tokio::io::empty(), output);
    let (code, line) = tokio::join!(relay, async move { frame::read(&mut BufReader::new(answer)).await });
    if code? == OWN_FAILURE {
        return Ok(None);
    }
    let line = line?;
    shape::check(&line, shape::RESPONSE)?;
    Ok(Some(serde_json::from_slice(&line)?))
}
