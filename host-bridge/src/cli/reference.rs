//! `vmtool completions` and `vmtool man`, which are made from the same definitions as `--help`.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Exit, print};

pub fn completions(shell: Shell) -> Exit {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "vmtool", &mut script);
    print(String::from_utf8(script)?.trim_end())?;
    Ok(0)
}

pub fn man(folder: &Path) -> Exit {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.map_err(|error| format!("cannot write to {}: {error}; name another folder", folder.display()))?;
    Ok(0)
}
