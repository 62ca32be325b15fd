//! `vmtool upload` and `vmtool download`.

use std::error::Error;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::config::Transport;
use vmtool_settings::{Options, Placement, Purpose, Settings};

use super::{Exit, OWN_FAILURE, block_on, print, tell};
use crate::remote::{Link, Task};
use crate::transfer::{self, Direction, Entry, Manner, Outcome, Place, Report};

const EXIT_CODES: &str =
    "The exit code is 1 if a conflict or a rule has left something out, and 125 for vmtool's own failure.";
/// Of each kind of path that is left out.
const MAX_NAMED: usize = 20;
/// For a far side that does not end when its work has.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Arguments {
    /// The command that reaches the other machine, such as 'ssh HOST'
    #[arg(long, value_name = "COMMAND")]
    remote: Option<Transport>,
    /// The folder there [default: the same as here, from the home folder]
    #[arg(long, value_name = "DIR")]
    remote_workspace: Option<PathBuf>,
    /// The folder here [default: the current one]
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
    common: Arguments,
    /// Also replace what has been changed there
    #[arg(long)]
    force: bool,
}

pub fn upload(UploadArguments { common, force }: UploadArguments, user: User) -> Exit {
    run(Direction::Upload, common, force, user)
}

pub fn download(arguments: Arguments, user: User) -> Exit {
    run(Direction::Download, arguments, false, user)
}

fn run(direction: Direction, arguments: Arguments, is_forced: bool, user: User) -> Exit {
    let Arguments { remote, remote_workspace, workspace, dry_run: is_dry_run } = arguments;
    let options = Options::for_transfer(workspace, remote, remote_workspace);
    let settings = Settings::resolve(&options, user.clone(), Purpose::Transfer)?;
    let Placement::Remote(remote) = Placement::resolve(&options, user, Purpose::Transfer)? else {
        return Err("name the other machine, as in --remote 'ssh HOST'".into());
    };
    for notice in settings.notices() {
        tell(notice);
    }
    let (result, report, ending) = block_on(async {
        let link = Link::open(remote.into(), Task::Transfer(direction)).await?;
        let (ours, theirs) = UnixStream::pair()?;
        let (input, output) = into_tokio(theirs)?.into_split();
        let relay = tokio::spawn(link.relay(input, output));
        let lead = move || {
            let mut report = Report::default();
            let manner = Manner { is_dry_run, is_forced };
            (transfer::lead(&settings, direction, manner, (&ours, &ours), &mut report), report)
        };
        let (result, report) = blocking(lead).await;
        Ok((result, report, tokio::time::timeout(PATIENCE, relay).await))
    })?;
    if result.is_ok() || !report.done.is_empty() {
        present(&report, direction, is_dry_run)?;
    }
    match (result, ending) {
        (Ok(()), _) => Ok((!report.left.is_empty()).into()),
        (Err(error), _) if !transfer::is_cut(&error) => Err(error.into()),
        (_, Ok(Ok(Err(lost)))) => Err(format!("{lost}\nNo file is left half-written. Run it again to finish").into()),
        // The far side has said why.
        (_, Ok(Ok(Ok(OWN_FAILURE)))) => Ok(OWN_FAILURE),
        (Err(error), _) => Err(error.into()),
    }
}

fn present(report: &Report, direction: Direction, is_dry_run: bool) -> Result<(), Box<dyn Error>> {
    let show = |place: &Place| text::one_line(&place.to_string_lossy());
    let (sent, removed): (Vec<_>, Vec<_>) = (report.done.iter())
        .filter(|change| change.wanted.as_ref().or(change.expected.as_ref()) != Some(&Entry::Folder))
        .partition(|change| change.wanted.is_some());
    for (verb, changes) in [("copy", &sent), ("remove", &removed)].into_iter().filter(|_| is_dry_run) {
        changes.iter().try_for_each(|change| print(&format!("{verb} {}", show(&change.place))))?;
    }
    let (far, way) = (
        text::excerpt(&report.far_folder.to_string_lossy()),
        if direction == Direction::Upload { "to" } else { "from" },
    );
    let (copied, and_removed) = if is_dry_run { ("Would copy", "remove") } else { ("Copied", "removed") };
    print(&format!("{copied} {} {way} {far}, and {and_removed} {}.", text::count(sent.len(), "file"), removed.len()))?;
    if let Some(receipt) = &report.receipt {
        print(&format!("Here: {receipt}. 'vmtool diff' shows it, and 'vmtool undo' takes it back."))?;
    }

    let with_reason = |place: &Place, why: &str| format!("{}: {}", show(place), text::excerpt(why));
    let (mut conflicts, mut refusals) = (Vec::new(), Vec::new());
    for (place, outcome) in &report.left {
        match outcome {
            Outcome::Refused(why) => refusals.push(with_reason(place, why)),
            _ => conflicts.push(show(place)),
        }
    }
    let cure = match direction {
        Direction::Upload => "download first, or replace them with --force",
        Direction::Download => "to get the far side's, move yours away and download again",
    };
    name_all(
        "not sent, as secret or unreadable",
        report.withheld.iter().map(|(place, why)| with_reason(place, why)).collect(),
    );
    name_all("refused", refusals);
    name_all(&format!("changed on both sides, and left as they are; {cure}"), conflicts);
    Ok(())
}

fn name_all(heading: &str, mut lines: Vec<String>) {
    if lines.len() > MAX_NAMED {
        let more = lines.drain(MAX_NAMED..).count();
        lines.push(format!("and {more} more"));
    }
    if !lines.is_empty() {
        tell(&format!("{heading}:\n  {}", lines.join("\n  ")));
    }
}
