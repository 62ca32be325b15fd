//! `vmtool status`.

mod describe;
mod model;
mod network;
mod render;
mod report;
mod snapshot;

use std::error::Error;
use std::sync::Arc;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::session::Session;
use vmtool_settings::workdir::Caller;
use vmtool_settings::{BaseSettings, Options, Placement, Purpose, Route, Settings, SettingsError};
use vmtool_store::kernel::{CacheMiss, Kernel};

use super::link::{self, RemoteSession};
use super::{Exit, block_on, print};
use crate::remote::task::{self, Task};
use crate::serve::control_client;
use crate::serve::registry::Registry;
use crate::transfer::archive;
use model::Status;

#[derive(clap::Args)]
#[command(after_help = "The exit code is 0 if this host can run a VM, and 1 if it cannot or if --check finds a leak.")]
pub struct StatusArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also start a VM, and test that it cannot reach the host's files, variables or loopback
    #[arg(long)]
    check: bool,
    /// Print what a bug report needs, without your paths, host names or variables
    #[arg(long, conflicts_with = "json")]
    report: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(StatusArguments { json, check, report, options }: StatusArguments, user: User) -> Exit {
    if options.kubernetes().is_some()
        && !report
        && let Placement::Remote(remote) = Placement::resolve(&options, user.clone(), Purpose::Session)?
    {
        let session = RemoteSession::without_workspace(remote, &options);
        let task = Task::Status(task::Status { json, check });
        return block_on(session.run(task, async |link| link::print_report(link, tokio::io::empty()).await));
    }
    let status = gather(&options, &user, check);
    if report {
        print(&report::render(status.as_ref().map_err(|error| &**error), &options, &user))?;
        return Ok(u8::from(!status.is_ok_and(|status| status.can_run)));
    }
    print_status(&status?, json)
}

/// Resolves the same options for each purpose that the status describes.
type Resolver<'a> = &'a dyn Fn(Purpose) -> Result<Settings, SettingsError>;

/// Prints the status of the pod that this process runs in.
pub fn at_remote_end(task::Status { json, check }: task::Status, resolve: Resolver<'_>) -> Exit {
    print_status(&of_workspace(&resolve(Purpose::Session)?, resolve, check)?, json)
}

fn print_status(status: &Status, json: bool) -> Exit {
    print(&if json { serde_json::to_string_pretty(status)? } else { render::render(status) })?;
    Ok(u8::from(!status.can_run))
}

/// Describes the VM of a workspace. With `check`, that includes booting it.
fn of_workspace(settings: &Settings, resolve: Resolver<'_>, check: bool) -> Result<Status, Box<dyn Error>> {
    let mut status = describe::with_workspace(settings)?;
    status.workdir = Some(resolve(Purpose::Terminal)?.workdir(Caller::Session).to_owned());
    status.notices.extend(archive::notices(settings.user(), settings.workspace()));
    if check && status.can_run {
        probe(resolve(Purpose::Probe)?, &mut status)?;
    }
    add_kernel(settings, &mut status);
    Ok(status)
}

/// Collects the status of this machine.
fn gather(options: &Options, user: &User, check: bool) -> Result<Status, Box<dyn Error>> {
    let resolve = |purpose| Settings::resolve(options, user.clone(), purpose);
    let mut status = match resolve(Purpose::Session) {
        Ok(settings) => of_workspace(&settings, &resolve, check)?,
        // Users often ask from their home folder, where all but the workspace can still be described.
        Err(
            ref refusal @ (SettingsError::WorkspaceHoldsHome(ref folder)
            | SettingsError::PrivatePathShared(ref folder, _)),
        ) if !check => {
            let settings = Settings::resolve_base(options, user.clone())?;
            let mut status = describe::without_workspace(&settings, folder)?;
            status.notices.insert(0, refusal.to_string());
            add_kernel(&settings, &mut status);
            status
        }
        Err(error) => return Err(error.into()),
    };
    if let Ok(Placement::Remote(remote)) = Placement::resolve(options, user.clone(), Purpose::Session) {
        status.notices.push(match remote.route() {
            Route::Command(command) => format!(
                "sessions run through '{command}' on a remote machine, but this status describes the local one; run 'vmtool status' there too"
            ),
            Route::Pod(_) => "sessions run in Kubernetes pods, but this status describes this machine; add --kubernetes NAMESPACE for a pod's".to_owned(),
        });
    }
    let sockets = Registry::open(user)?.live_sessions();
    status.sessions = block_on(async { Ok(control_client::describe_all(sockets).await) })?;
    Ok(status)
}

/// Adds the cached kernel's name, or a problem if it is damaged.
fn add_kernel(settings: &BaseSettings, status: &mut Status) {
    match Kernel::cached(settings) {
        Ok(kernel) => status.kernel = Some(kernel.name),
        Err(CacheMiss::Absent) => {}
        Err(CacheMiss::Damaged(damage)) => {
            status.problems.push(format!("{damage}; run 'vmtool setup' to repair it, or let the next start do so"));
            status.can_run = false;
        }
    }
}

/// Starts a VM, and adds what its probes find.
fn probe(settings: Settings, status: &mut Status) -> Result<(), Box<dyn Error>> {
    if let Err(CacheMiss::Damaged(damage)) = Kernel::cached(&settings) {
        status.notices.push(format!("{damage}, so the check has repaired it"));
    }
    let findings = block_on(async {
        let session = Session::new(settings, Arc::new(|_| {})).await?;
        let findings = session.findings().await;
        session.end().await;
        Ok(findings)
    })?;
    match findings {
        Ok(findings) => {
            for leak in findings.iter().filter(|finding| finding.leaked) {
                status.problems.push(format!("the sandbox leaks: the VM could {}; report this as a bug", leak.attempt));
            }
            status.probes = Some(findings);
        }
        Err(error) => status.problems.push(text::describe(&error)),
    }
    status.can_run = status.problems.is_empty();
    Ok(())
}
