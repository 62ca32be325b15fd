//! `vmtool fork diff`.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use serde_json::json;
use vmtool_base::output::Stream;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::fork::ForkName;
use vmtool_store::merge::{FilePatch, Merge, MergeRequest, Review, folders_to_fold, top_folder};

use crate::cli::review::{self, MAX_LINES};
use crate::cli::workspace::WorkspaceArgument;
use crate::cli::{Exit, print, print_notice};

/// The most files that a person is shown one by one, unless they name paths.
const MAX_FILES: usize = 300;

#[derive(clap::Args)]
#[command(
    after_help = "On a terminal and with --stat, a folder with hundreds of changes gets one line unless you name it."
)]
pub struct DiffArguments {
    /// The fork's name
    name: ForkName,
    /// Show only these files and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show only how many lines were added and removed in each file
    #[arg(long)]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workspace: WorkspaceArgument,
}

pub fn run(DiffArguments { name, paths, stat, json, workspace }: DiffArguments, user: User) -> Exit {
    let fork = workspace.fork(&user, &name)?;
    let has_colour = review::has_colour(&user);
    let settings = review::settings_of(&fork.workspace, user)?;
    let request = MergeRequest { paths: review::workspace_paths(&fork.workspace, &paths)?, ..MergeRequest::default() };
    let mut merge = Merge::preview(&fork, &vmtool_sandbox::destination(&settings), &request)?;
    let review = merge.review();
    if json {
        return print_json(&mut merge, &review, stat).map(|()| 0);
    }

    let is_for_person = stat || has_colour || io::stdout().is_terminal();
    let limit = if is_for_person && paths.is_empty() { MAX_FILES } else { usize::MAX };
    let folded = folders_to_fold(review.files.iter().map(|file| &*file.path), limit);
    let files = review.files.iter().filter(|file| !folded.contains_key(top_folder(&file.path)));
    let (mut added, mut removed) = (0, 0);
    for patch in merge.patches(files) {
        added += patch.added.unwrap_or(0);
        removed += patch.removed.unwrap_or(0);
        if stat {
            print(&stat_line(&patch))?;
        } else if is_for_person {
            review::print_diff(&patch.printable(), has_colour)?;
        } else {
            // A program gets the exact text.
            Stream::Stdout.check(io::stdout().write_all(&[patch.heading.as_bytes(), &patch.hunks].concat()))?;
        }
    }
    print_remarks(&review, &folded, stat)?;
    if stat && !review.files.is_empty() {
        let count = review.files.len() - folded.values().sum::<usize>();
        print(&format!("{}, +{added} -{removed}", text::count(count, "file")))?;
    }
    if review.is_empty() {
        print_notice(&format!(
            "the fork {name} has no unmerged changes{}",
            if paths.is_empty() { "" } else { " there" }
        ));
    }
    review::print_exceptions(&review, MAX_LINES);
    Ok(0)
}

/// Prints the folded folders and the branches, which are no part of a patch and so go to standard error beside one.
fn print_remarks(review: &Review, folded: &BTreeMap<&str, usize>, is_stat: bool) -> io::Result<()> {
    let folders = folded
        .iter()
        .map(|(folder, count)| format!("{} in {folder}/; name it to see them", text::count(*count, "change")));
    for line in folders.chain(review.branches.iter().map(|branch| format!("branch {branch}"))) {
        if is_stat {
            print(&line)?;
        } else {
            print_notice(&line);
        }
    }
    Ok(())
}

/// Prints the diff as one object on one line, a file at a time to save memory. Programs read it, so fields may only be
/// added.
fn print_json(merge: &mut Merge, review: &Review, is_stat: bool) -> Result<(), Box<dyn Error>> {
    let write = |json: &str| Stream::Stdout.check(io::stdout().write_all(text::escape_in_json(json).as_bytes()));
    write(r#"{"files":["#)?;
    for (index, patch) in merge.patches(review.files.iter()).enumerate() {
        let mut file = serde_json::to_value(&patch)?;
        if !is_stat {
            file["diff"] = json!(patch.heading + &String::from_utf8_lossy(&patch.hunks));
        }
        write(&format!("{}{file}", if index == 0 { "" } else { "," }))?;
    }
    write(&format!(r#"],"branches":{},"leftBehind":{}}}"#, json!(review.branches), json!(review.left_behind)))?;
    Ok(print("")?)
}

fn stat_line(FilePatch { entry, added, removed, .. }: &FilePatch) -> String {
    let size = match added.zip(*removed) {
        _ if entry.folder => "folder".to_owned(),
        Some((added, removed)) => format!("+{added} -{removed}"),
        None => "not shown".to_owned(),
    };
    format!("{} {} | {size}", entry.change, entry.name())
}
