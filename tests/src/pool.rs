//! A pool of running VMs that tests borrow, because a boot takes longer than most tests do.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::{Outcome, Project, Session, run, setting};

/// The sessions that no test is using. There are at most as many of one kind as there are test threads.
static IDLE: Mutex<Vec<PoolEntry>> = Mutex::new(Vec::new());

/// Runs a command, and then removes the folder `$0`. A static is never dropped, so this is what cleans up after the
/// pool: when the test process exits, `vmtool serve` sees the end of its input and exits too.
const RUN_AND_REMOVE: &str = r#""$@"; rm -rf "$0""#;

/// Deletes the held changes, the journal, the workspace's contents, and whatever a test has put beside the project's own
/// four folders.
const RESET: &str = r#""$VMTOOL_BIN" held drop --yes
"$VMTOOL_BIN" gc --all
chmod -R u+rwX .
find . -mindepth 1 -delete
cd ..
for name in *; do
  case $name in
    home | project | run | tmp) ;;
    *) chmod -R u+rwX "$name"; rm -rf "$name" ;;
  esac
done"#;

/// What a session was started with.
#[derive(Clone, Copy, PartialEq)]
struct VmKind {
    options: &'static [&'static str],
    config: &'static str,
}

struct PoolEntry {
    kind: VmKind,
    session: Session,
    session_id: String,
    project: Project,
}

/// A session that a test has borrowed. Dropping it returns it to the pool, or ends it if the test has failed.
pub struct SharedSession(Option<PoolEntry>);

/// Borrows a running session with the default options, and its project. The workspace and the undo journal are empty,
/// and git has a user name.
///
/// Other tests use the same VM before and afterwards, so a test needs [`Project::serve`] instead if it:
///
/// - leaves a process running, kills one of vmtool's, or changes the guest's system or the host's home folder;
/// - changes the session, as `initialize` and `expose` do;
/// - needs a config, a variable or a file to be there when the VM boots;
/// - looks at the whole audit log, at the notices, or at counters that start with the VM.
///
/// The guest's `/tmp` is not emptied, so a file there needs a name that no other test uses.
pub fn shared_vm() -> (Project, SharedSession) {
    borrow(VmKind { options: &[], config: "" })
}

/// Like [`shared_vm`], but commands run as the guest's root.
pub fn shared_root_vm() -> (Project, SharedSession) {
    borrow(VmKind { options: &["--root"], config: "" })
}

/// Like [`shared_root_vm`], but the guard refuses the changes that it would hold.
pub fn shared_refusing_vm() -> (Project, SharedSession) {
    borrow(VmKind { options: &["--root"], config: "[guard]\nhold = false\n" })
}

fn borrow(kind: VmKind) -> (Project, SharedSession) {
    let idle = IDLE.lock().unwrap().extract_if(.., |entry| entry.kind == kind).next();
    let entry = idle.unwrap_or_else(|| PoolEntry::boot(kind));
    (entry.project.clone(), SharedSession(Some(entry)))
}

impl PoolEntry {
    fn boot(kind: VmKind) -> Self {
        let project = Project::default();
        project.configure(kind.config);
        project.set_git_user();
        let mut command = project.command("sh");
        command.args(["-c", RUN_AND_REMOVE]).arg(project.outside(""));
        command.args([&setting("VMTOOL_BIN"), "serve"]).args(kind.options);
        let mut session = Session::start(&mut command);
        let session_id = session.id();
        let mut entry = Self { kind, session, session_id, project };
        entry.assert_workspace_is_empty();
        entry
    }

    /// Removes what a test has left.
    fn reset(&mut self) {
        // A command ends the journal's step, which a background job may have left open. `gc` would keep an open step.
        self.session.sh("true");
        run(self.project.command("bash").args(["-ec", RESET]).env("VMTOOL_BIN", setting("VMTOOL_BIN"))).ok();
        self.assert_workspace_is_empty();
        self.session.notices.clear();
    }

    /// Like any call, this one also brings the guest up to date, and takes the notes that wait for the next result.
    fn assert_workspace_is_empty(&mut self) {
        let listing = self.session.text("ls", json!({}));
        assert!(listing.starts_with("(empty directory)"), "the shared workspace is not empty: {listing}");
    }
}

impl SharedSession {
    fn entry(&self) -> &PoolEntry {
        self.0.as_ref().unwrap()
    }

    /// Returns the id that `--session` takes.
    pub fn id(&self) -> &str {
        &self.entry().session_id
    }

    /// Runs a script in this VM through `vmtool exec --session`.
    pub fn exec(&self, options: &[&str], script: &str) -> Outcome {
        self.entry().project.exec(&[&["--session", self.id()], options].concat(), script)
    }

    /// Returns the number of the session's latest call, as `vmtool diff` and `vmtool undo --to` take it.
    pub fn last_call(&self) -> u64 {
        let project = &self.entry().project;
        let log = project.read(project.outside(&format!("home/.local/state/vmtool/log/{}.jsonl", self.id())));
        let mut records = log.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let call = records.find(|record| record["event"] == "call").unwrap();
        call["call"].as_u64().unwrap()
    }
}

impl Deref for SharedSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.entry().session
    }
}

impl DerefMut for SharedSession {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.0.as_mut().unwrap().session
    }
}

impl Drop for SharedSession {
    fn drop(&mut self) {
        if let Some(mut entry) = self.0.take()
            && !std::thread::panicking()
        {
            entry.reset();
            IDLE.lock().unwrap().push(entry);
        }
    }
}
