//! Puts the user's terminal in raw mode for a program in the VM, and restores it however vmtool ends.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use rustix::termios::{self, OptionalActions, OutputModes, Termios};
use vmtool_protocol::guest::WindowSize;
use vmtool_trace::OrTrace;

use crate::helper;

/// The escape sequences that turn off the modes that a killed full-screen program leaves on.
///
/// In order, they reset the alternate screen, a hidden cursor, colours, synchronised output, mouse reports, focus
/// reports, bracketed paste, and three kinds of key encoding. The alternate screen is entered before it is left,
/// because leaving it while it is not active would move the cursor.
const SCREEN_RESET: &str = "\x1b[?1049h\x1b[?1049l\x1b[?25h\x1b[0m\x1b[?2026l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\
    \x1b[?1004l\x1b[?2004l\x1b[?1l\x1b>\x1b[<u\x1b[>4m";

/// Returns the terminal's size, or `None` unless both standard input and standard output are terminals.
pub fn size() -> Option<WindowSize> {
    if !termios::isatty(io::stdin()) {
        return None;
    }
    let size = termios::tcgetwinsize(io::stdout()).ok()?;
    Some(WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
        width_in_pixels: size.ws_xpixel,
        height_in_pixels: size.ws_ypixel,
    })
}

/// Whether `stream` is a terminal without output processing, so that a line must end with `\r\n`.
pub fn is_raw(stream: impl AsFd) -> bool {
    termios::tcgetattr(stream).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST))
}

/// A guard that keeps the terminal in raw mode, in which every key reaches the VM unchanged, until it is dropped.
pub struct RawMode {
    original_modes: Termios,
    /// The process that restores the terminal if this one is killed.
    janitor: Child,
    /// The janitor acts when this closes.
    _janitor_socket: UnixStream,
    /// Whether to reset the screen on drop, because the program has had no chance to restore it.
    pub needs_reset: bool,
}

impl RawMode {
    /// Starts the janitor, and switches the terminal to raw mode.
    pub fn enter() -> io::Result<Self> {
        // In a background job this stops us with SIGTTOU, until the shell has handed over the terminal and undone its
        // own modes.
        termios::tcdrain(io::stdin())?;
        let (mut socket, janitor_end) = UnixStream::pair()?;
        let mut command = helper::self_command(helper::TERMINAL_JANITOR_ROLE);
        let janitor = command.stdin(Stdio::inherit()).stderr(OwnedFd::from(janitor_end)).spawn()?;
        // This closes our copy of the janitor's end.
        drop(command);
        // The janitor sends one byte when it has saved the original modes.
        socket.read_exact(&mut [0])?;
        let original_modes = termios::tcgetattr(io::stdin())?;
        let mode = Self { original_modes, janitor, _janitor_socket: socket, needs_reset: true };
        mode.reapply()?;
        Ok(mode)
    }

    /// Switches to raw mode again. Call it after a signal has stopped this process, because the shell then sets its own
    /// modes.
    pub fn reapply(&self) -> io::Result<()> {
        Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, &to_raw(&self.original_modes))?)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // The terminal's replies to the guest's queries must not reach the user's shell as input.
        termios::tcflush(io::stdin(), termios::QueueSelector::IFlush).ok_or_trace("discard the terminal's input");
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original_modes).ok_or_trace("restore the terminal");
        if self.needs_reset {
            reset_screen();
        }
        self.janitor.kill().and_then(|()| self.janitor.wait()).ok_or_trace("stop the terminal's janitor");
    }
}

fn to_raw(original: &Termios) -> Termios {
    let mut raw = original.clone();
    raw.make_raw();
    raw
}

fn reset_screen() {
    // This bypasses the lock on standard output, which a blocked thread may hold. It fails if the terminal has closed.
    rustix::io::write(io::stdout(), SCREEN_RESET.as_bytes()).ok();
}

/// The janitor's main function, which waits for its parent to die and then restores the terminal. Its standard error is
/// a socket to the parent.
pub fn restore_after_parent() -> io::Result<()> {
    // In a session of its own, the janitor gets none of the terminal's signals, and may set modes from the background.
    rustix::process::setsid()?;
    let original_modes = termios::tcgetattr(io::stdin())?;
    let mut parent = UnixStream::from(io::stderr().as_fd().try_clone_to_owned()?);
    parent.write_all(&[0])?;
    // An error means that the parent has gone, as the end of the stream does.
    io::copy(&mut parent, &mut io::sink()).ok();
    // If the terminal is not in our raw mode, the shell has already set modes of its own, which must stay.
    let flags = |modes: &Termios| (modes.input_modes, modes.output_modes, modes.local_modes);
    if flags(&termios::tcgetattr(io::stdin())?) == flags(&to_raw(&original_modes)) {
        termios::tcsetattr(io::stdin(), OptionalActions::Flush, &original_modes)?;
    }
    reset_screen();
    Ok(())
}
