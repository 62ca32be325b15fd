//! `vmtool publish`.

use vmtool_base::user::User;
use vmtool_protocol::session::{Publish, Published};
use vmtool_settings::ForkName;
use vmtool_settings::config::Publication;

use super::allow::session_here;
use super::{Exit, block_on, print};
use crate::serve::control_client::ControlClient;
use crate::serve::registry::Registry;

#[derive(clap::Args)]
pub struct PublishArguments {
    /// The port to publish, written as for --publish [default: list the published ports]
    #[arg(value_name = "[HOST_PORT:]GUEST_PORT")]
    port: Option<Publication>,
    /// The id of the session, as `vmtool status` lists it [default: the session whose workspace contains the current
    /// folder]
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Use the live session in this fork
    #[arg(long, value_name = "NAME", conflicts_with = "session")]
    fork: Option<ForkName>,
}

pub fn run(PublishArguments { port, session, fork }: PublishArguments, user: User) -> Exit {
    let registry = Registry::open(&user)?;
    let id = match session {
        Some(id) => id,
        None => session_here(&registry, fork.as_ref(), "--publish")?,
    };
    let socket = registry.connect(&id)?;
    let published = block_on(async {
        let (client, _streams) = ControlClient::new(socket)?;
        Ok(match port {
            Some(port) => vec![client.publish(Publish { port: port.to_string() }).await?],
            None => client.info().await?.published,
        })
    })?;
    if published.is_empty() {
        print(&format!("Session {id} has no published port."))?;
    }
    for Published { host_port, guest_port } in published {
        print(&format!("The VM's port {guest_port} is at http://127.0.0.1:{host_port}"))?;
    }
    Ok(0)
}
