//! `vmtool upload` and `vmtool download`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_settings::{ForkName, Options, Purpose, Route, Settings};

use super::link::RemoteArguments;
use super::{Exit, OWN_FAILURE, block_on, print, print_notice};
use crate::remote::Task;
use crate::remote::transfers::{self, TransferError};
use crate::transfer::{Direction, TransferOptions, TransferReport};

const EXIT_CODES: &str =
    "The exit code is 1 if a file was skipped because of a conflict or a rule, and 125 for vmtool's own failure.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct TransferArguments {
    /// The workspace on this machine [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The fork on this machine that the pod's session was started with
    #[arg(long, value_name = "NAME")]
    fork: Option<ForkName>,
    /// Only list what would change
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    remote: RemoteArguments,
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct UploadArguments {
    /// Also overwrite files that have been changed on the remote machine
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: TransferArguments,
}

pub fn upload(UploadArguments { common, force }: UploadArguments, user: User) -> Exit {
    run(Direction::Upload, common, force, user)
}

pub fn download(arguments: TransferArguments, user: User) -> Exit {
    run(Direction::Download, arguments, false, user)
}

fn run(direction: Direction, arguments: TransferArguments, is_forced: bool, user: User) -> Exit {
    let TransferArguments { remote, workspace, fork, dry_run: is_dry_run } = arguments;
    let options = Options::without_vm(workspace, fork);
    let settings = Arc::new(Settings::resolve(&options, user.clone(), Purpose::Transfer)?);
    let target = remote.target(options, user)?;
    if settings.fork().is_some() && matches!(target.remote.route(), Route::Command(_)) {
        return Err("a transfer through --remote copies only the workspace itself; leave out --fork".into());
    }
    for notice in settings.notices() {
        print_notice(notice);
    }
    let fork_flag = settings.fork().map(|name| format!(" --fork {name}")).unwrap_or_default();
    let (report, result) = block_on(async {
        let (link, pod) = target.open(Task::Transfer(direction)).await?;
        Ok(transfers::run(link, settings, direction, TransferOptions { is_dry_run, is_forced, pod }).await)
    })?;
    if result.is_ok() || !report.done.is_empty() {
        print_changes(&report, direction, is_dry_run)?;
        if let Some(receipt) = &report.receipt {
            print(&format!(
                "On this machine: {receipt}. 'vmtool diff{fork_flag}' shows it, and 'vmtool undo{fork_flag}' takes it back."
            ))?;
        }
        let cure = match direction {
            Direction::Upload => "download first, or replace them with --force",
            Direction::Download => "to get the remote version, move yours away and download again",
        };
        report.exceptions(cure).iter().for_each(|paragraph| print_notice(paragraph));
    }
    match result {
        Ok(()) => Ok(u8::from(!report.skipped.is_empty())),
        Err(TransferError::Link(lost)) => {
            Err(format!("{lost}\nNo file is left half-written. Run it again to finish").into())
        }
        Err(TransferError::Remote) => Ok(OWN_FAILURE),
        Err(error) => Err(error.into()),
    }
}

/// Prints how many files were copied and removed, and in a dry run each one's path.
fn print_changes(report: &TransferReport, direction: Direction, is_dry_run: bool) -> io::Result<()> {
    let (copied, removed) = report.copied_and_removed();
    if is_dry_run {
        copied.iter().try_for_each(|path| print(&format!("copy {path}")))?;
        removed.iter().try_for_each(|path| print(&format!("remove {path}")))?;
    }
    let folder = text::excerpt(&report.remote_folder.to_string_lossy());
    let to_or_from = if direction == Direction::Upload { "to" } else { "from" };
    let (copy, remove) = if is_dry_run { ("Would copy", "remove") } else { ("Copied", "removed") };
    let count = text::count(copied.len(), "file");
    print(&format!("{copy} {count} {to_or_from} {folder}, and {remove} {}.", removed.len()))
}
