//! `vmtool allow`.

use std::error::Error;
use std::path::Path;

use vmtool_base::user::User;
use vmtool_egress::rules::Rule;
use vmtool_protocol::session::{AllowHost, DecisionScope};
use vmtool_settings::ForkName;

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
    /// Use the live session in this fork
    #[arg(long, value_name = "NAME", conflicts_with = "session")]
    fork: Option<ForkName>,
    /// Allow it in this project's later sessions too
    #[arg(long)]
    always: bool,
}

pub fn run(AllowArguments { host, session, fork, always }: AllowArguments, user: User) -> Exit {
    let registry = Registry::open(&user)?;
    let id = match session {
        Some(id) => id,
        None => session_here(&registry, fork.as_ref(), "--allow-host")?,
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

/// Returns the id of the only live session whose workspace contains the current folder, and that works in `fork`, or else
/// in no fork. `flag` is what a new session would take instead of the command.
pub fn session_here(registry: &Registry, fork: Option<&ForkName>, flag: &str) -> Result<String, Box<dyn Error>> {
    let here = std::env::current_dir()?;
    let sockets = registry.live_sessions();
    let mut sessions = block_on(async { Ok(control_client::describe_all(sockets).await) })?;
    sessions.retain(|info| here.starts_with(Path::new(&info.host_workspace)));
    let (sessions, others): (Vec<_>, Vec<_>) =
        sessions.into_iter().partition(|info| info.fork.as_deref() == fork.map(ForkName::as_str));
    let ids: Vec<_> = sessions.into_iter().map(|info| info.id).collect();
    match &ids[..] {
        [only] => Ok(only.clone()),
        [] => {
            let place = fork.map(|name| format!("the fork {name} of ")).unwrap_or_default();
            let in_forks: Vec<_> = others
                .iter()
                .filter_map(|info| Some(format!("{} in the fork {}", info.id, info.fork.as_ref()?)))
                .collect();
            let cure = match &in_forks[..] {
                [] => format!("name one with --session, or start one with {flag}"),
                _ => format!("choose one with --fork or --session: {}", in_forks.join(", ")),
            };
            Err(format!("no session is live in {place}{}; {cure}", here.display()).into())
        }
        _ => Err(format!("several sessions are live here ({}); name one with --session", ids.join(", ")).into()),
    }
}
