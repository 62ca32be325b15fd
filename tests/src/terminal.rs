//! A user's terminal, played by tmux.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::{Project, run, setting, wait_until};

/// How long to wait for a text on the screen. It is long because the rig runs a VM inside an emulated one.
const SCREEN_TIMEOUT: Duration = Duration::from_secs(300);

/// A terminal of 100 columns and 30 rows, with a host shell in the workspace in which `vmtool` is the binary under test.
///
/// The shell is dash, because bash would restore the terminal's modes itself, and so hide it if vmtool did not.
pub struct Terminal<'p>(&'p Project);

impl<'p> Terminal<'p> {
    /// Opens the terminal, and waits until its shell takes commands.
    pub fn open(project: &'p Project) -> Self {
        let terminal = Self(project);
        terminal.tmux(&["-f", "/dev/null", "new-session", "-d", "-x", "100", "-y", "30", "dash", "-i"]);
        terminal.enter(&format!("PS1='host> '; alias vmtool='{}'", setting("VMTOOL_BIN")));
        terminal.wait_for_prompt("host>");
        terminal
    }

    fn command(&self) -> Command {
        let mut command = self.0.command("tmux");
        command.arg("-S").arg(self.0.outside("tmux"));
        command
    }

    #[track_caller]
    fn tmux(&self, arguments: &[&str]) -> String {
        run(self.command().args(arguments)).ok()
    }

    /// Types a line.
    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", "--", line]);
        self.press("Enter");
    }

    /// Presses a key, as tmux names it.
    pub fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    /// Waits until the host's shell is back, and empties the screen and its scrollback.
    ///
    /// Call this before waiting for a text that an earlier program has left there. Otherwise the wait ends at once, and
    /// the next line is typed before the terminal is raw, which turns its Enter into a line feed.
    #[track_caller]
    pub fn clear(&self) {
        self.wait_for_prompt("host>");
        self.tmux(&["send-keys", "-R", ";", "clear-history"]);
        self.press("Enter");
        self.wait_for_screen("only a prompt", |screen| screen.trim() == "host>");
    }

    /// Changes the terminal's size.
    pub fn resize(&self, columns: u16, rows: u16) {
        self.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
    }

    /// Expands a tmux format, such as `#{pane_pid}`.
    pub fn expand(&self, format: &str) -> String {
        self.tmux(&["display-message", "-p", format]).trim_end().to_owned()
    }

    /// Returns the terminal's modes, as `stty -g` prints them.
    pub fn modes(&self) -> String {
        self.0.host(&format!("stty -g -F {}", self.expand("#{pane_tty}")))
    }

    /// Returns the screen and its scrollback, with wrapped lines joined.
    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-"])
    }

    #[track_caller]
    fn wait_for_screen(&self, what: &str, holds: impl Fn(&str) -> bool) {
        let start = Instant::now();
        while !holds(&self.screen()) {
            assert!(start.elapsed() < SCREEN_TIMEOUT, "never saw {what:?} in:\n{}", self.screen());
            std::thread::sleep(Duration::from_millis(50) + start.elapsed() / 20);
        }
    }

    /// Waits until the screen shows `text`. Typed text is shown too, so `text` should not be a part of any.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.wait_for_screen(text, |screen| screen.contains(text));
    }

    /// Waits until the screen ends with `prompt`.
    #[track_caller]
    pub fn wait_for_prompt(&self, prompt: &str) {
        self.wait_for_screen(prompt, |screen| screen.trim_end().ends_with(prompt));
    }

    /// Waits until the host's shell is back, and checks the exit code of its last command.
    #[track_caller]
    pub fn assert_exit_code(&self, code: u8) {
        let file = self.0.outside("exit-code");
        self.wait_for_prompt("host>");
        self.enter(&format!("echo $? > {0}.new; mv {0}.new {0}", file.display()));
        wait_until("the shell answers", 60, || file.exists());
        assert_eq!(self.0.read(&file), format!("{code}\n"), "{}", self.screen());
        std::fs::remove_file(file).unwrap();
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.command().arg("kill-server").output().ok();
    }
}
