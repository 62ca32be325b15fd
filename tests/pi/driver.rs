//! Starts Pi and runs steps in it, through `drive.mjs`.

use std::path::Path;

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, descendants, have_ended, setting, wait_until};

/// Prints a value that differs between the host and each VM.
pub const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
pub const ALL_TOOLS: [&str; 2] = ["--tools", "read,write,edit,bash,grep,find,ls"];

/// The folders in `TMPDIR` in which Pi caches its own compiled code and that of its extensions.
const COMPILE_CACHES: [&str; 2] = ["node-compile-cache", "jiti"];

/// Returns the full path of a file in the repository.
pub fn source(path: &str) -> String {
    format!("{}/{path}", setting("VMTOOL_TEST_SOURCE"))
}

/// Returns a project whose Pi is offline and talks to the scripted model.
pub fn project() -> Project {
    let mut project = Project::default();
    project.env.insert("PI_OFFLINE".into(), "1".into());
    project.env.insert("VMTOOL_BIN".into(), setting("VMTOOL_BIN"));
    set_pi_settings(&project, json!({}));
    share_compile_caches(&project);
    project
}

/// Links the project's compile caches to folders that all tests use, since Pi starts three times as slowly without them.
/// Pi checks each entry against its source, so a stale one is never used.
fn share_compile_caches(project: &Project) {
    for name in COMPILE_CACHES {
        let shared = Path::new(&setting("VMTOOL_TEST_CACHE")).join("pi").join(name);
        std::fs::create_dir_all(&shared).unwrap();
        std::os::unix::fs::symlink(shared, project.outside("tmp").join(name)).unwrap();
    }
}

/// Writes Pi's settings: those that select the scripted model, and the fields of `extra`.
pub fn set_pi_settings(project: &Project, extra: Value) {
    let mut settings = json!({
        "defaultProvider": "mock", "defaultModel": "mock", "compaction": {"enabled": false},
        "retry": {"enabled": false}, "cacheWarming": "off", "enableAnalytics": false,
    });
    settings.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    project.write(project.outside("home/.pi/agent/settings.json"), settings.to_string());
}

/// Returns the text of a step's result.
#[track_caller]
pub fn text(result: &Value) -> &str {
    result["text"].as_str().unwrap_or_else(|| panic!("no text in {result}"))
}

/// Checks that a step succeeded, and returns its text.
#[track_caller]
pub fn ok(result: Value) -> String {
    assert_eq!(result["isError"], false, "{result}");
    text(&result).to_owned()
}

#[track_caller]
pub fn assert_fails(result: Value, cause: &str) {
    assert!(result["isError"] == true && text(&result).contains(cause), "expected {cause:?}: {result}");
}

#[track_caller]
pub fn assert_in_guest(boot_id: &str) {
    let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    assert!(boot_id.len() == host.len() && boot_id != host, "not a guest's boot id: {boot_id:?}");
}

/// Returns how the extension names the machine under test.
pub fn machine() -> &'static str {
    if setting("VMTOOL_TEST_BACKEND") == "qemu" { "qemu (emulated)" } else { "kvm" }
}

/// Checks that the processes end, and that vmtool leaves no file, within five seconds.
#[track_caller]
pub fn assert_nothing_left(project: &Project, processes: &[(u32, String)]) {
    let belongs_to_pi = |path: &str| path.contains("/pi-") || COMPILE_CACHES.iter().any(|name| path.ends_with(name));
    wait_until(&format!("{processes:?} and their files are gone"), 5, || {
        have_ended(processes) && project.leftovers().lines().all(belongs_to_pi)
    });
}

/// Starts the scripted model, for a Pi that the test starts itself. It will make `calls`.
pub fn model(project: &Project, calls: Value) -> Session {
    let mut driver = Session::start(project.command("node").arg(source("tests/pi/drive.mjs")));
    driver.call("queue", json!({"calls": calls}));
    driver
}

/// Pi in RPC mode. Dropping it kills it.
pub struct Pi {
    driver: Session,
    pub pid: u32,
}

impl Pi {
    /// Starts `program`, which must run Pi and pass further arguments on to it.
    pub fn start(project: &Project, program: &str, args: &[&str]) -> Self {
        let mut driver = model(project, json!([]));
        let pid = driver.call("start", json!({"program": program, "args": args}));
        Self { driver, pid: serde_json::from_value(pid).unwrap() }
    }

    /// Starts Pi with no extension but those installed or named in `args`.
    pub fn plain(project: &Project, args: &[&str]) -> Self {
        Self::start(project, &setting("PI_BIN"), args)
    }

    /// Starts Pi with vmtool's extension.
    pub fn sandboxed(project: &Project, args: &[&str]) -> Self {
        Self::plain(project, &[&["-e", &source("extension")], args].concat())
    }

    /// Runs a step, as `drive.mjs` describes them, and returns its result.
    #[track_caller]
    pub fn step(&mut self, step: Value) -> Value {
        self.driver.call("step", step)
    }

    /// Has the model call a tool.
    #[track_caller]
    pub fn tool(&mut self, name: &str, args: Value) -> Value {
        self.step(json!({"tool": name, "args": args}))
    }

    #[track_caller]
    pub fn read(&mut self, path: impl AsRef<Path>) -> Value {
        self.tool("read", json!({"path": path.as_ref()}))
    }

    #[track_caller]
    pub fn bash(&mut self, command: &str) -> Value {
        self.tool("bash", json!({"command": command}))
    }

    /// Runs a command as the user does with `!`.
    #[track_caller]
    pub fn bang(&mut self, command: &str) -> Value {
        self.step(json!({"bang": command}))
    }

    #[track_caller]
    pub fn prompt(&mut self, message: &str) {
        assert_eq!(self.step(json!({"prompt": message}))["isError"], false);
    }

    /// Runs one of Pi's RPC commands, checks that it succeeds, and returns its data.
    #[track_caller]
    pub fn rpc(&mut self, command: Value) -> Value {
        let reply = self.step(json!({"rpc": command}));
        assert_eq!(reply["isError"], false, "{reply}");
        reply["data"].clone()
    }

    /// Has the model make these calls when any Pi next asks it.
    pub fn queue(&mut self, calls: Value) {
        self.driver.call("queue", json!({"calls": calls}));
    }

    /// Reloads Pi's extensions. Pi must have been started with `reload.mjs`.
    pub fn reload(&mut self) {
        self.prompt("/reload-now");
    }

    pub fn session_file(&mut self) -> String {
        self.rpc(json!({"type": "get_state"}))["sessionFile"].as_str().unwrap().to_owned()
    }

    /// Checks that the bash tool and `!` run in the same VM, and returns its boot id.
    #[track_caller]
    pub fn guest_boot_id(&mut self) -> String {
        let id = ok(self.bash(BOOT_ID));
        assert_in_guest(&id);
        assert_eq!(ok(self.bang(BOOT_ID)), id);
        id
    }

    /// Starts a step, and returns once it has printed `ready`.
    pub fn begin_until_ready(&mut self, step: Value) -> u64 {
        let printed = self.driver.begin("printed", json!({"text": "ready"}));
        let id = self.driver.begin("step", step);
        let response = self.driver.finish(printed);
        assert!(response["error"].is_null(), "{response}");
        id
    }

    pub fn finish(&mut self, id: u64) -> Value {
        self.driver.finish(id)["result"].clone()
    }

    /// Returns what the model and the user have been sent.
    pub fn seen(&mut self) -> Value {
        self.driver.call("seen", json!({}))
    }

    /// Returns `field` of each request to the user interface that has it.
    fn ui(&mut self, field: &str) -> Vec<String> {
        self.seen()["ui"].as_array().unwrap().iter().filter_map(|event| Some(event[field].as_str()?.into())).collect()
    }

    pub fn notices(&mut self) -> Vec<String> {
        self.ui("message")
    }

    pub fn questions(&mut self) -> Vec<String> {
        self.ui("title")
    }

    pub fn footers(&mut self) -> Vec<String> {
        self.ui("statusText")
    }

    /// Waits until the footer shows the machine, and then `rest`.
    #[track_caller]
    pub fn wait_for_footer(&mut self, rest: &str) {
        let footer = format!("vmtool: {}{rest}", machine());
        wait_until(&format!("the footer is {footer:?}"), 180, || self.footers().last() == Some(&footer));
    }

    /// Checks that Pi runs exactly one `vmtool serve`, and returns its process id.
    #[track_caller]
    pub fn serve_pid(&self) -> u32 {
        let serving: Vec<_> = descendants(self.pid).into_iter().filter(|(_, line)| line.contains(" serve ")).collect();
        assert_eq!(serving.len(), 1, "{serving:?}");
        serving[0].0
    }

    /// Shuts Pi down, and checks that it exits with 0, that no extension failed, and that it printed no error.
    #[track_caller]
    pub fn quit(mut self) {
        let status = self.driver.call("quit", json!({}));
        let seen = self.seen();
        assert_eq!((status, &seen["extensionErrors"], &seen["stderr"]), (json!(0), &json!([]), &json!("")));
    }
}
