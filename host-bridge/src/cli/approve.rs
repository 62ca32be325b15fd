//! `vmtool approve`.

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_settings::config::ProjectFile;

use super::workspace::WorkspaceArgument;
use super::{Exit, confirm, print};

#[derive(clap::Args)]
#[command(
    after_help = "The approval applies only to this folder, and only until the file changes. The exit code is 1 if you decline."
)]
pub struct ApproveArguments {
    #[command(flatten)]
    workspace: WorkspaceArgument,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub fn run(ApproveArguments { workspace, yes }: ApproveArguments, user: User) -> Exit {
    let workspace = workspace.find(&user)?;
    let missing = || format!("{} has no .vmtool.toml to approve", workspace.display());
    let file = ProjectFile::load(&workspace, &user.home)?.ok_or_else(missing)?;
    if file.loosening_keys().is_empty() {
        print(&format!("{} only tightens the rules, and needs no approval.", file.path.display()))?;
        return Ok(0);
    }
    show(&file)?;
    if !yes && !confirm("Approve it?", "read the file")? {
        return Ok(1);
    }
    record(&file, &user)?;
    print("Approved. It takes effect in the next session.")?;
    Ok(0)
}

/// Prints the whole file, and names the keys in it that need approval.
pub fn show(file: &ProjectFile) -> std::io::Result<()> {
    let shown: Vec<_> =
        file.text.lines().map(|line| format!("  | {}", text::one_line(&line.replace('\t', " ")))).collect();
    print(&format!(
        "{}:\n{}\nThese keys can loosen the sandbox: {}",
        file.path.display(),
        shown.join("\n"),
        file.loosening_keys().join(", ")
    ))
}

/// Records that the user approves the file.
pub fn record(file: &ProjectFile, user: &User) -> Result<(), String> {
    let state = user.state();
    file.approve(&state).map_err(|error| {
        format!("cannot record the approval in {}: {error}; make that writable, or set XDG_STATE_HOME", state.display())
    })
}
