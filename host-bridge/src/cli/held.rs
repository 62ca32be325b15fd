//! `vmtool held`.

use std::error::Error;
use std::path::PathBuf;

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_settings::Settings;
use vmtool_store::held;
use vmtool_store::merge::{Destination, Diff, MergeReport, Review};

use super::review::{self, MAX_LINES, NOT_DONE};
use super::workspace::WorkspaceArgument;
use super::{Exit, confirm, print, print_notice};

const NOTHING_HELD: &str = "No change is held.";
const CURE: &str = "accept the other paths by naming them, make the two sides agree, or use 'vmtool held drop'";

#[derive(clap::Subcommand)]
pub enum HeldCommand {
    /// List the held changes
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        workspace: WorkspaceArgument,
    },
    /// Show what accepting would do to your files, line by line
    Diff(Selection),
    /// Show the held changes, and write them to your files
    #[command(
        after_help = "The exit code is 1 if there is a conflict or you decline, and nothing is changed then. It is \
        also 1 if a file could not be written."
    )]
    Accept {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
    /// Forget the held changes, so that the VM sees your files again
    #[command(after_help = "The exit code is 1 if you decline.")]
    Drop {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Selection {
    /// Only these files and folders [default: all held changes]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workspace: WorkspaceArgument,
}

/// The checked arguments of one command.
struct Request<'s> {
    destination: Destination<'s>,
    paths: Vec<PathBuf>,
    is_json: bool,
    is_confirmed: bool,
    has_colour: bool,
}

pub fn run(command: HeldCommand, user: User) -> Exit {
    let (action, Selection { paths, json, workspace }, is_confirmed): (fn(&Request<'_>) -> Exit, _, _) = match command {
        HeldCommand::List { json, workspace } => (list, Selection { paths: Vec::new(), json, workspace }, false),
        HeldCommand::Diff(selection) => (diff, selection, false),
        HeldCommand::Accept { selection, yes } => (accept, selection, yes),
        HeldCommand::Drop { selection, yes } => (drop, selection, yes),
    };
    let has_colour = review::has_colour(&user);
    let settings = settings_of(workspace, user)?;
    let paths = review::workspace_paths(settings.workspace(), &paths)?;
    action(&Request {
        destination: vmtool_sandbox::destination(&settings),
        paths,
        is_json: json,
        is_confirmed,
        has_colour,
    })
}

fn settings_of(workspace: WorkspaceArgument, user: User) -> Result<Settings, Box<dyn Error>> {
    review::settings_of(&workspace.store(&user)?.workspace, user)
}

fn lines(review: &Review) -> Vec<String> {
    review.files.iter().map(|file| format!("{} {}", file.change, file.name())).collect()
}

fn list(request: &Request<'_>) -> Exit {
    let review = held::list(&request.destination)?;
    if request.is_json {
        review::print_json(&review)?;
    } else if review.is_empty() {
        print(NOTHING_HELD)?;
    } else {
        print(&lines(&review).join("\n"))?;
        review::print_exceptions(&review, MAX_LINES);
    }
    Ok(0)
}

fn diff(request: &Request<'_>) -> Exit {
    let diff = held::diff(&request.destination, &request.paths)?;
    if request.is_json {
        review::print_json(&diff)?;
    } else if diff.review.is_empty() {
        print_notice("no change is held");
    } else {
        review::print_diff(&diff.text, request.has_colour)?;
        review::print_exceptions(&diff.review, MAX_LINES);
    }
    Ok(0)
}

fn accept(request: &Request<'_>) -> Exit {
    let Diff { review, text } = held::diff(&request.destination, &request.paths)?;
    if review.has_conflicts() {
        return review::print_report(
            &MergeReport { review, ..MergeReport::default() },
            request.is_json,
            MAX_LINES,
            CURE,
        );
    }
    if review.is_empty() && !request.is_json {
        return Ok(print(NOTHING_HELD).map(|()| 0)?);
    }
    if !review.is_empty() && !request.is_confirmed {
        // The question is asked on standard error, and the diff must not be in a pipe meanwhile.
        if request.is_json || !std::io::IsTerminal::is_terminal(&std::io::stdout()) {
            print_notice(&format!("these changes are held:\n{}", text.trim_end()));
        } else {
            review::print_diff(&text, request.has_colour)?;
        }
        review::print_exceptions(&review, MAX_LINES);
        if !confirm("Your machine will run or obey these files. Accept them?", "read them with 'vmtool held diff'")? {
            return Ok(NOT_DONE);
        }
    }
    let report = held::accept(&request.destination, &request.paths, &review.digest)?;
    review::print_report(&report, request.is_json, MAX_LINES, CURE)
}

fn drop(request: &Request<'_>) -> Exit {
    if !request.is_confirmed {
        let review = held::diff(&request.destination, &request.paths)?.review;
        if !review.is_empty() {
            print_notice(&format!("these changes are held:\n  {}", lines(&review).join("\n  ")));
            if !confirm("Drop them for good?", "read them with 'vmtool held diff'")? {
                return Ok(NOT_DONE);
            }
        }
    }
    let dropped = held::drop(&request.destination, &request.paths)?;
    if request.is_json {
        review::print_json(&dropped)?;
    } else if dropped.is_empty() {
        print(NOTHING_HELD)?;
    } else {
        print(&format!("Dropped {}.", text::count(dropped.files.len(), "held change")))?;
    }
    Ok(0)
}
