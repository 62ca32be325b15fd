//! A process that outlives a client which is killed, to download its pod's changes and delete the pod.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vmtool_base::helper;
use vmtool_base::prompts::Notify;
use vmtool_base::user::User;
use vmtool_settings::config::ObjectName;
use vmtool_settings::{Options, Placement, Purpose, Settings};
use vmtool_trace::OrTrace;

use super::cluster::{Cluster, Kind};
use super::workspace::PodWorkspace;
use super::{Error, Pod, inventory};

/// What the janitor looks after.
#[derive(Serialize, Deserialize)]
struct Orders {
    /// The options for downloads, with the namespace.
    flags: Vec<String>,
    /// The user may choose another current context meanwhile.
    context: Option<String>,
    is_claim: bool,
    name: ObjectName,
}

/// The janitor acts if this process ends before this is dropped.
pub(super) struct Janitor(Child);

impl Janitor {
    /// Starts a janitor for the object `name`, which need not exist yet. `options` are those for downloads.
    pub fn start(
        user: &User,
        cluster: &Cluster,
        kind: Kind,
        name: &ObjectName,
        options: Options,
    ) -> Result<Self, Error> {
        let flags = options.with_kubernetes(Some(cluster.namespace.clone())).to_arguments()?;
        let orders =
            Orders { flags, context: cluster.context.clone(), is_claim: kind == Kind::Claim, name: name.clone() };
        let mut command = helper::self_command(helper::POD_JANITOR_ROLE);
        // It needs what this process needs to log in, and must outlive a signal to this process's group.
        command.arg(serde_json::to_string(&orders)?).envs(&user.env).current_dir(".").process_group(0);
        Ok(Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }

    /// Has the janitor download before it deletes.
    pub fn expect_changes(&mut self) {
        self.0.stdin.as_mut().map(|input| input.write_all(&[0]).ok_or_trace("tell the pod's janitor"));
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // After a panic, it is left to do its work.
        if !std::thread::panicking() {
            self.0.kill().and_then(|()| self.0.wait()).ok_or_trace("stop the pod's janitor");
        }
    }
}

/// Waits until the client has gone, and returns the janitor's work.
pub fn wait_for_client(orders: &[u8], user: User) -> Result<impl Future<Output = Result<(), Error>> + use<>, Error> {
    let orders: Orders = serde_json::from_slice(orders)?;
    let has_changes = io::stdin().read_to_end(&mut Vec::new())? > 0;
    Ok(clean_up(orders, has_changes, user))
}

/// If the download fails, the pod stays until its idle timeout, so that the user can still download from it.
async fn clean_up(orders: Orders, has_changes: bool, user: User) -> Result<(), Error> {
    let options = Options::from_arguments(&orders.flags)?;
    let base = Settings::resolve_base(&options, user.clone())?;
    let mut settings = base.pod(&options);
    settings.config.context = orders.context;
    let cluster = Cluster::connect(&base, &settings).await?;
    let kind = if orders.is_claim { Kind::Claim } else { Kind::Pod };
    let Some(object) = cluster.find(kind, &orders.name).await?.0 else { return Ok(()) };
    if has_changes && let Placement::Remote(remote) = Placement::resolve(&options, user.clone(), Purpose::Transfer)? {
        let local = Arc::new(Settings::resolve(&options, user.clone(), Purpose::Transfer)?);
        let pod = Pod::of(&cluster, kind, &object).await?;
        let nobody: Notify = Arc::new(|_| {});
        PodWorkspace::new(&pod, &remote, local).download_all(&nobody).await?;
    }
    inventory::remove(&cluster, kind, &object, &user).await
}
