//! `vmtool setup`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{fs, io};

use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_sandbox::vm::machine;
use vmtool_sandbox::vm::snapshot::SnapshotRecipe;
use vmtool_settings::{BaseSettings, Options, Settings};
use vmtool_store::kernel::{Kernel, KernelCandidate, KernelError};
use vmtool_store::{CachePolicy, disk};

use super::{Exit, print, print_notice};

#[derive(clap::Args)]
pub struct SetupArguments {
    /// Find or download the kernel again, even if one is cached
    #[arg(long)]
    force: bool,
    /// Use this bzImage or vmlinux from now on. It is copied, and must first boot once
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The folder of that kernel's modules [default: its folder in /lib/modules, if it has one]
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
    /// Go back from a kernel that was chosen with --kernel to the default one
    #[arg(long, conflicts_with_all = ["kernel", "modules"])]
    default_kernel: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: SetupArguments, user: User) -> Exit {
    let settings = Settings::resolve_base(&arguments.options, user)?;
    let cache_policy = if arguments.force { CachePolicy::Refresh } else { CachePolicy::Reuse };
    let kernel = match &arguments.kernel {
        Some(file) => install_custom(&settings, file, arguments.modules.as_deref())?,
        None if arguments.default_kernel => Kernel::restore_default(&settings, cache_policy, &print_notice)?,
        None => Kernel::obtain(&settings, cache_policy, &print_notice)?,
    };
    print(&format!("kernel: {} (in {})", kernel.name, kernel.folder.display()))?;
    disk::find_mke2fs(&settings)?;
    let machine = machine::choose(&settings, &print_notice)?;
    print(&format!("machine: {}", machine::name(&machine)))?;
    if let Some(recipe) = SnapshotRecipe::new(&settings, &machine::spec(&settings, machine)?, &kernel) {
        match recipe.make() {
            Ok(()) => print("snapshot: ready")?,
            Err(error) => print_notice(&format!("VMs will boot cold, because no snapshot could be made: {error}")),
        }
    }
    Ok(0)
}

/// Makes `file` the guest's kernel, once it has run a command. If it cannot, the kernel stays what it was.
fn install_custom(settings: &BaseSettings, file: &Path, modules: Option<&Path>) -> Result<Kernel, Box<dyn Error>> {
    let candidate = KernelCandidate::prepare(settings, file, modules)?;
    if let Some(notice) = candidate.notice() {
        print_notice(notice);
    }
    disk::find_mke2fs(settings)?;
    let machine = machine::name(&machine::choose(settings, &|_| {})?);
    print_notice(&format!("trying the kernel on the {machine} machine"));
    boot_once(settings, &candidate, machine).map_err(|error| KernelError::Unsuitable(file.to_owned(), error))?;
    Ok(candidate.install()?)
}

/// Runs `true` in a VM that has the candidate's kernel, an empty workspace and none of the user's settings or state.
fn boot_once(settings: &BaseSettings, candidate: &KernelCandidate, machine: &str) -> io::Result<()> {
    let folder = candidate.cache_home();
    let workspace = folder.join("workspace");
    fs::create_dir(&workspace)?;
    let mut command = settings.host_command(Path::new("/proc/self/exe"));
    command.env("XDG_CACHE_HOME", folder);
    for variable in ["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"] {
        command.env(variable, folder.join(variable));
    }
    // A snapshot would be made in the background, after this folder has gone.
    let config = folder.join("XDG_CONFIG_HOME/vmtool");
    fs::create_dir_all(&config)?;
    fs::write(config.join("config.toml"), "snapshot = false\n")?;
    command.args(["exec", "--backend", machine, "--cpus", "1", "--memory", "512M", "--workspace"]).arg(workspace);
    let output = command.args(["--", "true"]).output()?;
    if output.status.success() {
        return Ok(());
    }
    let report = text::printable(String::from_utf8_lossy(&output.stderr).trim());
    Err(io::Error::other(format!("it could not run a command ({}):\n{report}", output.status)))
}
