//! `vmtool approve`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use super::{Exit, print};
use crate::config::{Config, ProjectFile};
use crate::settings::find_workspace;
use crate::text;
use crate::user::User;

#[derive(clap::Args)]
#[command(after_help = "The approval holds for this folder and this exact content. The exit code is 1 if you decline.")]
pub struct Arguments {
    /// The project's folder [default: here]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

pub fn run(Arguments { workspace, yes }: Arguments, user: User) -> Exit {
    let configured = Config::load(&user.config_file(), &user.home)?.workspace;
    let workspace = find_workspace(workspace.or(configured).as_deref())?;
    let missing = || format!("{} has no .vmtool.toml to approve", workspace.display());
    let file = ProjectFile::load(&workspace, &user.home)?.ok_or_else(missing)?;
    let keys = file.loosening_keys();
    if keys.is_empty() {
        print(&format!("{} only tightens the rules, and needs no approval.", file.path.display()))?;
        return Ok(0);
    }
    let shown: Vec<_> =
        file.text.lines().map(|line| format!("  | {}", text::one_line(&line.replace('\t', " ")))).collect();
    print(&format!(
        "{}:\n{}\nThese keys can loosen the sandbox: {}",
        file.path.display(),
        shown.join("\n"),
        keys.join(", ")
    ))?;
    if !yes && !agrees()? {
        return Ok(1);
    }
    let state = user.state();
    file.approve(&state).map_err(|error| {
        format!("cannot record it in {}: {error}; make that writable, or set XDG_STATE_HOME", state.display())
    })?;
    print("Approved. It holds from the next session on.")?;
    Ok(0)
}

fn agrees() -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Err(io::Error::other("there is no terminal to ask on; read the file, then pass --yes"));
    }
    write!(io::stderr(), "Approve it? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
