//! `--kubernetes` against a real cluster, whose node runs in the rig and has room for two VMs.

mod endings;
mod failures;
mod fleet;
mod pool;
mod sessions;

use vmtool_tests::{Namespace, Outcome, Project, Session};

fn new_namespace() -> Namespace {
    Namespace::new(Project::default())
}

/// Runs vmtool with `arguments`, which are split at whitespace, and then `--kubernetes`.
fn vmtool(namespace: &Namespace, arguments: &str) -> Outcome {
    namespace.project.run_vmtool(&format!("{arguments} --kubernetes {}", namespace.name))
}

fn exec(namespace: &Namespace, script: &str) -> Outcome {
    namespace.project.exec(&["--kubernetes", &namespace.name], script)
}

/// Starts a session whose standard error goes to the file `stderr` beside the workspace.
fn serve(namespace: &Namespace, options: &[&str]) -> Session {
    let project = &namespace.project;
    let stderr = std::fs::File::create(project.outside("stderr")).unwrap();
    Session::start(project.vmtool(&["serve", "--kubernetes", &namespace.name]).args(options).stderr(stderr))
}

/// Ends a session that [`serve`] has started, and returns what it has printed on standard error.
fn end(namespace: &Namespace, session: Session) -> String {
    drop(session);
    namespace.project.read(namespace.project.outside("stderr"))
}
