//! `vmtool init`: works out the hosts, secrets and images that a project needs, and writes them to its `.vmtool.toml`.
//!
//! The project is not trusted. Nothing in it is run, and it cannot make a credential go to any host but the one for which
//! the user holds it.

mod project;
mod proposal;
mod servers;
mod tools;

use std::error::Error;
use std::fs::{self, Permissions};
use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;

use vmtool_base::user::User;
use vmtool_base::{stored, text};
use vmtool_sandbox::network::remembered;
use vmtool_settings::config::{ProjectFile, parse_secret_flag};
use vmtool_settings::{Options, Purpose, Settings};

use super::workspace::WorkspaceArgument;
use super::{Exit, approve, confirm, print};
use proposal::Proposal;

#[derive(clap::Args)]
#[command(
    after_help = "Without a terminal and without --yes, it only prints what it would write. No secret's value is \
    ever written. The exit code is 1 if you decline."
)]
pub struct InitArguments {
    #[command(flatten)]
    workspace: WorkspaceArgument,
    /// Use the variable NAME as the secret for these hosts, and as git's password if one has a remote
    // It is parsed later, because clap's error would quote a secret that was put here by mistake.
    #[arg(long = "secret", value_name = "NAME=HOST[,HOST]")]
    secrets: Vec<String>,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub fn run(InitArguments { workspace, secrets, yes }: InitArguments, user: User) -> Exit {
    let named_secrets = secrets.iter().map(|flag| parse_secret_flag(flag)).collect::<Result<Vec<_>, _>>()?;
    let options = Options::default().with_workspace(Some(workspace.find(&user)?));
    let settings = Settings::resolve(&options, user, Purpose::Session)?;
    let (user, workspace) = (settings.user(), settings.workspace());
    let existing = ProjectFile::load(workspace, &user.home)?;
    let unapproved =
        existing.as_ref().filter(|file| !file.loosening_keys().is_empty() && !file.is_approved(&user.state()));

    let mut network = settings.network().clone();
    network.allow_hosts.extend(remembered::load(user, workspace)?);
    if let Some(file) = unapproved {
        network = network.merged_with(file.full_config().network);
    }
    let mut proposal = Proposal::new(&settings, network, &named_secrets);
    proposal.add_containers(&settings, &existing.as_ref().map(ProjectFile::full_config).unwrap_or_default());
    let old_text = existing.as_ref().map(|file| file.text.as_str());
    let new_text = proposal.additions.apply_to(old_text.unwrap_or_default());
    let new_text = new_text.ok_or("cannot edit .vmtool.toml; add the rules and secrets to it yourself")?;
    let file = ProjectFile::parse(workspace, new_text, &user.home)?;

    describe(&proposal)?;
    if proposal.additions.is_empty() && unapproved.is_none() {
        print("There is nothing to add to .vmtool.toml.")?;
        return Ok(0);
    }
    approve::show(&file)?;
    if let Some(old) = unapproved {
        let keys = old.loosening_keys().join(", ");
        print(&format!("These keys were in the file already, and you have not approved them: {keys}"))?;
        // Whoever passes --yes has decided before seeing the file.
        if yes {
            return Err(
                "--yes does not approve keys that came with the project; review them with 'vmtool approve' first"
                    .into(),
            );
        }
    }
    if !yes && !io::stdin().is_terminal() {
        print("Nothing was written, because there is no terminal to ask on. To write it, pass --yes.")?;
        return Ok(0);
    }
    if !yes && !confirm("Write and approve this file?", "read the file")? {
        return Ok(1);
    }
    write(&settings, &file, old_text)?;
    approve::record(&file, user)?;
    print("Written and approved. It takes effect in the next session.")?;
    Ok(0)
}

/// Prints the reason for each addition, and what the user has to do themselves.
fn describe(Proposal { reasons, advice, .. }: &Proposal) -> io::Result<()> {
    if !reasons.is_empty() {
        print(&format!("This project needs:\n{}\n", text::table(reasons)))?;
    }
    advice.iter().try_for_each(|line| print(&format!("Note: {}", text::one_line(line))))
}

/// Replaces the project's file, unless it has changed since `old_text` was read.
fn write(settings: &Settings, file: &ProjectFile, old_text: Option<&str>) -> Result<(), Box<dyn Error>> {
    let current = ProjectFile::load(settings.workspace(), &settings.user().home)?;
    if current.as_ref().map(|current| current.text.as_str()) != old_text {
        return Err(format!("{} has changed meanwhile; run 'vmtool init' again", file.path.display()).into());
    }
    if old_text == Some(&file.text) {
        return Ok(());
    }
    let for_new_file = || Permissions::from_mode(0o666 & !settings.user().for_guest().umask);
    let permissions = file.path.metadata().map_or_else(|_| for_new_file(), |stat| stat.permissions());
    stored::write_atomically(&file.path, &file.text)
        .and_then(|()| fs::set_permissions(&file.path, permissions))
        .map_err(|error| format!("cannot write {}: {error}; make the folder writable", file.path.display()).into())
}
