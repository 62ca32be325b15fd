//! How commands reach another machine: through the command of `--remote`, or in a Kubernetes pod.

use std::error::Error;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;
use vmtool_base::output;
use vmtool_base::prompts::Notify;
use vmtool_base::user::User;
use vmtool_sandbox::network::remembered;
use vmtool_sandbox::plan::git_settings::GitSettings;
use vmtool_settings::config::{ObjectName, Transport};
use vmtool_settings::{Options, Placement, Purpose, RemoteSettings, Route, Settings};

use super::{Exit, block_on, print_notice};
use crate::kubernetes::manifest::Origin;
use crate::kubernetes::session::PodSession;
use crate::kubernetes::{Cluster, inventory};
use crate::remote::{Link, Task, command};

const REMOTE: &str = "Remote options";

/// A task that starts a VM on another machine. With `--kubernetes`, that machine is made for it.
pub struct RemoteSession {
    pub remote: Arc<RemoteSettings>,
    /// The options for downloads from a pod.
    options: Options,
    /// The settings of the workspace that a pod gets a copy of.
    local: Option<Arc<Settings>>,
    /// Told about a pod's start, if the client is a program. A person gets that on standard error.
    pub progress: Option<Notify>,
    /// Cancelled if the client goes away.
    pub abandoned: CancellationToken,
}

impl RemoteSession {
    /// `options` are those that `remote` was resolved from.
    pub fn new(mut remote: Box<RemoteSettings>, options: &Options) -> Result<Self, Box<dyn Error>> {
        let options = options.for_downloads(remote.local_workspace());
        let mut local = None;
        if matches!(remote.route(), Route::Pod(_)) {
            let settings = Settings::resolve(&options, remote.local().user().clone(), Purpose::Transfer)?;
            let allowed_hosts = remembered::load(settings.user(), settings.workspace())?;
            remote.add_for_pod(GitSettings::read(&settings).identity(), &allowed_hosts);
            local = Some(Arc::new(settings));
        }
        Ok(Self { local, ..Self::without_workspace(remote, &options) })
    }

    /// Like [`Self::new`], for a task that needs nothing of the local workspace, so that any folder will do.
    pub fn without_workspace(remote: Box<RemoteSettings>, options: &Options) -> Self {
        let options = options.for_downloads(remote.local_workspace());
        Self { remote: remote.into(), options, local: None, progress: None, abandoned: CancellationToken::new() }
    }

    /// Leaves a pod's workspace empty, and does not download it.
    pub fn skip_transfers(&mut self) {
        self.local = None;
    }

    /// Has `work` relay a link that runs `task`.
    pub async fn run<T>(
        self,
        task: Task,
        work: impl AsyncFnOnce(Link) -> Result<T, Box<dyn Error>>,
    ) -> Result<T, Box<dyn Error>> {
        let Self { remote, options, local, progress, abandoned } = self;
        let settings = match remote.route() {
            Route::Command(words) => return work(command::open(words, &remote, task).await?).await,
            Route::Pod(settings) => settings,
        };
        let notify = Arc::new(print_notice);
        PodSession { remote: &remote, settings, options, local, progress, notify, abandoned }.run(task, work).await
    }
}

// The flags of a command that uses what is already on another machine.
#[derive(Default, clap::Args)]
pub struct RemoteArguments {
    /// The command that reaches the remote machine, such as 'ssh HOST'
    #[arg(long, value_name = "COMMAND", help_heading = REMOTE)]
    remote: Option<Transport>,
    /// The workspace on the remote machine [default: the same path, relative to the home folder]
    #[arg(long, value_name = "DIR", help_heading = REMOTE)]
    remote_workspace: Option<PathBuf>,
    /// Use the pod of the workspace's live session in this namespace
    #[arg(long, value_name = "NAMESPACE", help_heading = REMOTE, conflicts_with_all = ["remote", "remote_workspace"])]
    kubernetes: Option<ObjectName>,
    /// Use this pod, as `vmtool kubernetes list` names it
    #[arg(long, value_name = "NAME", help_heading = REMOTE, conflicts_with_all = ["remote", "remote_workspace"])]
    pod: Option<ObjectName>,
}

impl RemoteArguments {
    /// Whether a flag asks for another machine.
    pub fn are_given(&self) -> bool {
        self.added_to(Options::default()).names_remote_machine() || self.pod.is_some()
    }

    /// Returns these flags as a user would type them, each after a space.
    pub fn typed(&self) -> Result<String, Box<dyn Error>> {
        let mut flags = self.added_to(Options::default()).to_arguments()?;
        flags.extend(self.pod.as_ref().map(|name| format!("--pod={name}")));
        let quoted = flags.iter().filter_map(|flag| flag.split_once('='));
        Ok(quoted
            .map(|(name, value)| Ok(format!(" {name} {}", shlex::try_quote(value)?)))
            .collect::<Result<_, shlex::QuoteError>>()?)
    }

    fn added_to(&self, options: Options) -> Options {
        options
            .with_remote(self.remote.clone())
            .with_remote_workspace(self.remote_workspace.clone())
            .with_kubernetes(self.kubernetes.clone())
    }

    /// Returns the machine that these flags or the config name.
    pub fn target(self, options: Options, user: User) -> Result<Target, Box<dyn Error>> {
        Target::resolve(self.added_to(options), self.pod, user)
    }
}

/// A machine that exists already: the one that a command reaches, or a running pod.
pub struct Target {
    pub remote: Arc<RemoteSettings>,
    options: Options,
    pod: Option<ObjectName>,
}

impl Target {
    pub fn resolve(options: Options, pod: Option<ObjectName>, user: User) -> Result<Self, Box<dyn Error>> {
        let Placement::Remote(remote) = Placement::resolve(&options, user, Purpose::Transfer)? else {
            return Err("name the remote machine, as in --remote 'ssh HOST' or --kubernetes NAMESPACE".into());
        };
        if pod.is_some() && matches!(remote.route(), Route::Command(_)) {
            return Err("--pod needs --kubernetes NAMESPACE".into());
        }
        Ok(Self { remote: remote.into(), options, pod })
    }

    /// Opens a link. For a pod, it also returns the uid under which its transfers are recorded.
    pub async fn open(&self, task: Task) -> Result<(Link, Option<String>), Box<dyn Error>> {
        let remote = &self.remote;
        let settings = match remote.route() {
            Route::Command(words) => return Ok((command::open(words, remote, task).await?, None)),
            Route::Pod(settings) => settings,
        };
        let workspace = remote.local_workspace().ok_or("a pod needs a workspace on this machine")?;
        let origin = Origin { settings: remote.local(), workspace, fork: self.options.fork() };
        let cluster = Cluster::connect(remote.local(), settings).await?;
        let pod = inventory::find_running(&cluster, settings, &origin, self.pod.as_ref()).await?;
        Ok((pod.open(remote, task).await?, Some(pod.uid)))
    }

    /// Runs a task that prints a report, and returns its exit code.
    pub fn print(&self, task: Task, input: impl AsyncRead + Unpin) -> Exit {
        block_on(async { print_report(self.open(task).await?.0, input).await })
    }
}

/// Relays a task that prints a report to standard output. A program gets the exact text, and a terminal gets it safe.
pub async fn print_report(link: Link, input: impl AsyncRead + Unpin) -> Exit {
    let link = if io::stdout().is_terminal() { link.with_printable_output() } else { link };
    Ok(link.relay(input, output::stdout()).await?)
}
