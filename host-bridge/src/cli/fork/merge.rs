//! `vmtool fork merge`.

use std::path::PathBuf;

use vmtool_base::user::User;
use vmtool_store::fork::ForkName;
use vmtool_store::merge::{self, MergeRequest, Review};

use crate::cli::review::{self, MAX_LINES, NOT_DONE};
use crate::cli::workspace::WorkspaceArgument;
use crate::cli::{Exit, confirm, print, print_notice};

const CURE: &str =
    "merge the other paths by naming them, or make the two sides agree: edit the file here or in the fork";

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if there is a conflict or you decline, and nothing is changed then. It is also \
    1 if a rule or an error has kept a file or a commit out, while the rest has arrived."
)]
pub struct MergeArguments {
    /// The fork's name
    name: ForkName,
    /// Merge only these files and folders [default: all files, and the fork's commits]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Bring the fork's commits as branches, and only those of its files that are named
    #[arg(long)]
    branches: bool,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Only list what would be done
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workspace: WorkspaceArgument,
}

pub fn run(
    MergeArguments { name, paths, branches, yes, dry_run, json, workspace }: MergeArguments,
    user: User,
) -> Exit {
    let fork = workspace.fork(&user, &name)?;
    let settings = review::settings_of(&fork.workspace, user)?;
    let destination = vmtool_sandbox::destination(&settings);
    let mut request = MergeRequest {
        paths: review::workspace_paths(&fork.workspace, &paths)?,
        with_branches: branches,
        is_only_branches: branches && paths.is_empty(),
        is_dry_run: dry_run,
        digest: None,
    };
    if !yes && !dry_run {
        let planned = merge::merge(&fork, &destination, &MergeRequest { is_dry_run: true, ..request.clone() })?;
        if planned.review.has_conflicts() {
            return review::print_report(&planned, json, MAX_LINES, CURE);
        }
        if !planned.review.is_empty() {
            // Standard output is kept for the result.
            print_notice(&format!("merging the fork {name}:{}", listed(&planned.review, MAX_LINES)));
            review::print_exceptions(&planned.review, MAX_LINES);
            if !confirm("Merge it?", &format!("review it with 'vmtool fork diff {name}'"))? {
                return Ok(NOT_DONE);
            }
        }
        request.digest = Some(planned.review.digest);
    }
    let report = merge::merge(&fork, &destination, &request)?;
    let limit = if dry_run { usize::MAX } else { MAX_LINES };
    if !json && !report.review.has_conflicts() {
        // After a merge, the receipt names the files.
        let branches = report.review.branches.iter().map(|branch| format!("branch {branch}"));
        for line in if dry_run { report.review.arrivals(MAX_LINES) } else { branches.collect() } {
            print(&line)?;
        }
    }
    review::print_report(&report, json, limit, CURE)
}

fn listed(review: &Review, limit: usize) -> String {
    review.arrivals(limit).iter().map(|line| format!("\n  {line}")).collect()
}
