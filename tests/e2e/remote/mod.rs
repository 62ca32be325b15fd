//! `--remote`, `vmtool upload` and `vmtool download`.

mod hostile;
mod sessions;
mod transfers;

use vmtool_tests::{Outcome, Project, run};

fn vmtool(project: &Project, words: &str) -> Outcome {
    run(&mut project.vmtool(&words.split(' ').collect::<Vec<_>>()))
}
