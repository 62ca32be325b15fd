//! `vmtool upload` and `vmtool download`.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::config::Transport;
use vmtool_settings::{Options, Placement, Purpose, Settings};
use vmtool_trace::OrTrace;

use super::{Exit, OWN_FAILURE, block_on, print, print_notice};
use crate::remote::{Link, Task};
use crate::transfer::{self, ChangeOutcome, Direction, FileState, RelativePath, TransferOptions, TransferReport};

const EXIT_CODES: &str =
    "The exit code is 1 if a file was skipped because of a conflict or a rule, and 125 for vmtool's own failure.";
/// The most paths that are listed under one heading of skipped paths.
const MAX_LISTED: usize = 20;
/// How long the link gets to close after the transfer has ended.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct TransferArguments {
    /// The command that reaches the remote machine, such as 'ssh HOST'
    #[arg(long, value_name = "COMMAND")]
    remote: Option<Transport>,
    /// The workspace on the remote machine [default: the same path, relative to the home folder]
    #[arg(long, value_name = "DIR")]
    remote_workspace: Option<PathBuf>,
    /// The workspace on this machine [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Only list what would change
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct UploadArguments {
    #[command(flatten)]
    common: TransferArguments,
    /// Also overwrite files that have been changed on the remote machine
    #[arg(long)]
    force: bool,
}

pub fn upload(UploadArguments { common, force }: UploadArguments, user: User) -> Exit {
    run(Direction::Upload, common, force, user)
}

pub fn download(arguments: TransferArguments, user: User) -> Exit {
    run(Direction::Download, arguments, false, user)
}

fn run(direction: Direction, arguments: TransferArguments, is_forced: bool, user: User) -> Exit {
    let TransferArguments { remote, remote_workspace, workspace, dry_run: is_dry_run } = arguments;
    let options = Options::for_transfer(workspace, remote, remote_workspace);
    let settings = Settings::resolve(&options, user.clone(), Purpose::Transfer)?;
    let Placement::Remote(remote) = Placement::resolve(&options, user, Purpose::Transfer)? else {
        return Err("name the remote machine, as in --remote 'ssh HOST'".into());
    };
    for notice in settings.notices() {
        print_notice(notice);
    }
    let (result, report, link_result) = block_on(async {
        let link = Link::open(remote.into(), Task::Transfer(direction)).await?;
        // The transfer is blocking code, and reaches the link through this pair.
        let (for_transfer, for_link) = UnixStream::pair()?;
        let (input, output) = into_tokio(for_link)?.into_split();
        let relay = tokio::spawn(link.relay(input, output));
        let run_transfer = move || {
            let mut report = TransferReport::default();
            let options = TransferOptions { is_dry_run, is_forced };
            let streams = (&for_transfer, &for_transfer);
            let result = transfer::run_local_end(&settings, direction, options, streams, &mut report);
            (result, report)
        };
        let (result, report) = blocking(run_transfer).await;
        let joined = tokio::time::timeout(CLOSE_TIMEOUT, relay).await.ok_or_trace("wait for the link to close");
        Ok((result, report, joined.and_then(|joined| joined.ok_or_trace("relay the link"))))
    })?;
    if result.is_ok() || !report.done.is_empty() {
        print_changes(&report, direction, is_dry_run)?;
        print_skipped(&report, direction);
    }
    match (result, link_result) {
        (Ok(()), _) => Ok(u8::from(!report.skipped.is_empty())),
        (Err(error), _) if !transfer::is_disconnect(&error) => Err(error.into()),
        (_, Some(Err(lost))) => Err(format!("{lost}\nNo file is left half-written. Run it again to finish").into()),
        // The remote end has already printed the cause.
        (_, Some(Ok(OWN_FAILURE))) => Ok(OWN_FAILURE),
        (Err(error), _) => Err(error.into()),
    }
}

fn printable(path: &RelativePath) -> String {
    text::one_line(&path.to_string_lossy())
}

/// Prints how many files were copied and removed, and in a dry run each one's path. Folders are not counted.
fn print_changes(report: &TransferReport, direction: Direction, is_dry_run: bool) -> io::Result<()> {
    let files = report
        .done
        .iter()
        .filter(|change| change.wanted.as_ref().or(change.expected.as_ref()) != Some(&FileState::Folder));
    let (copied, removed): (Vec<_>, Vec<_>) = files.partition(|change| change.wanted.is_some());
    if is_dry_run {
        for change in &copied {
            print(&format!("copy {}", printable(&change.path)))?;
        }
        for change in &removed {
            print(&format!("remove {}", printable(&change.path)))?;
        }
    }
    let folder = text::excerpt(&report.remote_folder.to_string_lossy());
    let to_or_from = if direction == Direction::Upload { "to" } else { "from" };
    let (copy, remove) = if is_dry_run { ("Would copy", "remove") } else { ("Copied", "removed") };
    let count = text::count(copied.len(), "file");
    print(&format!("{copy} {count} {to_or_from} {folder}, and {remove} {}.", removed.len()))?;
    if let Some(receipt) = &report.receipt {
        print(&format!("On this machine: {receipt}. 'vmtool diff' shows it, and 'vmtool undo' takes it back."))?;
    }
    Ok(())
}

/// Lists, on standard error, the paths that were withheld, refused or in conflict.
fn print_skipped(report: &TransferReport, direction: Direction) {
    let with_reason = |path: &RelativePath, why: &str| format!("{}: {}", printable(path), text::excerpt(why));
    let withheld = report.withheld.iter().map(|(path, why)| with_reason(path, why)).collect();
    let mut conflicts = Vec::new();
    let mut refusals = Vec::new();
    for (path, outcome) in &report.skipped {
        match outcome {
            ChangeOutcome::Refused(why) => refusals.push(with_reason(path, why)),
            _ => conflicts.push(printable(path)),
        }
    }
    let cure = match direction {
        Direction::Upload => "download first, or replace them with --force",
        Direction::Download => "to get the remote version, move yours away and download again",
    };
    print_list("not sent, because they are secret or unreadable", withheld);
    print_list("refused", refusals);
    print_list(&format!("changed on both machines, and left as they are; {cure}"), conflicts);
}

/// Prints the first few `lines` under `heading`, or nothing if there are none.
fn print_list(heading: &str, mut lines: Vec<String>) {
    if lines.len() > MAX_LISTED {
        let more = lines.len() - MAX_LISTED;
        lines.truncate(MAX_LISTED);
        lines.push(format!("and {more} more"));
    }
    if !lines.is_empty() {
        print_notice(&format!("{heading}:\n  {}", lines.join("\n  ")));
    }
}
