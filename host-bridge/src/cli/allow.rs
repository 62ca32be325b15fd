//! `vmtool allow`.

use std::error::Error;
use std::path::Path;

use vmtool_base::user::User;
use vmtool_egress::rules::Rule;
use vmtool_protocol::session::{AllowHost, DecisionScope};

use super::{Exit, block_on, print};
use crate::serve::control_client::{self, ControlClient};
use crate::serve::registry::Registry;

#[derive(clap::Args)]
pub struct AllowArguments {
    /// The host to allow, written as for --allow-host
    #[arg(value_name = "HOST[:PORT]")]
    host: Rule,
    /// The id of the session, as `vmtool status` lists it [default: the session whose workspace contains the current
    /// folder]
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Allow it in this project's later sessions too
    #[arg(long)]
    always: bool,
}

pub fn run(AllowArguments { host, session, always }: AllowArguments, user: User) -> Exit {
    let registry = Registry::open(&user)?;
    let id = match session {
        Some(id) => id,
        None => session_here(&registry, "--allow-host")?,
    };
    let scope = if always { DecisionScope::Project } else { DecisionScope::Session };
    let socket = registry.connect(&id)?;
    block_on(async {
        let (client, _streams) = ControlClient::new(socket)?;
        Ok(client.allow_host(AllowHost { host: host.to_string(), scope }).await?)
    })?;
    print(&format!(
        "Allowed {host} in session {id}{}.",
        if always { ", and in this project from now on" } else { "" }
    ))?;
    Ok(0)
}

/// Returns the id of the only live session whose workspace contains the current folder. `flag` is what a new session
/// would take instead of the command.
pub fn session_here(registry: &Registry, flag: &str) -> Result<String, Box<dyn Error>> {
    let here = std::env::current_dir()?;
    let sockets = registry.live_sessions();
    let mut sessions = block_on(async { Ok(control_client::describe_all(sockets).await) })?;
    sessions.retain(|info| here.starts_with(Path::new(&info.host_workspace)));
    let ids: Vec<_> = sessions.into_iter().map(|info| info.id).collect();
    match &ids[..] {
        [only] => Ok(only.clone()),
        [] => {
            Err(format!("no session is live in {}; name one with --session, or start one with {flag}", here.display())
                .into())
        }
        _ => Err(format!("several sessions are live here ({}); name one with --session", ids.join(", ")).into()),
    }
}
