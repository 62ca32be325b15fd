//! The user's terminal while a program in the VM has it, and the way back however we end.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use rustix::termios::{self, OptionalActions, OutputModes, Termios};
use vmtool_protocol::guest::WindowSize;

use crate::helper;

/// Undoes what a full-screen program that was killed leaves on. In order: the other screen (entered first, since leaving
/// it unasked would move the cursor), a hidden cursor, colours, a batched update, the mouse, focus and paste reports,
/// and three kinds of key codes.
const SCREEN_RESET: &str = "\x1b[?1049h\x1b[?1049l\x1b[?25h\x1b[0m\x1b[?2026l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\
    \x1b[?1004l\x1b[?2004l\x1b[?1l\x1b>\x1b[<u\x1b[>4m";

/// `None` unless both our input and our output are a terminal.
pub fn size() -> Option<WindowSize> {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|_| termios::isatty(io::stdin()))?;
    Some(WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
        width_in_pixels: size.ws_xpixel,
        height_in_pixels: size.ws_ypixel,
    })
}

/// Whether a line break there does not return the cursor.
pub fn is_raw(stream: impl AsFd) -> bool {
    termios::tcgetattr(stream).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST))
}

/// Every key goes to the VM as it is, until this is dropped.
pub struct RawMode {
    usual: Termios,
    /// Restores the terminal if our end of its socket closes, as when we are killed.
    janitor: (Child, UnixStream),
    /// The program has had no chance to leave the screen as it found it.
    pub needs_reset: bool,
}

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        // In the background this stops us, until the shell has given up the terminal and its own modes.
        termios::tcdrain(io::stdin())?;
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = helper::ourselves(helper::TERMINAL_JANITOR_ROLE);
        let janitor = command.stdin(Stdio::inherit()).stderr(OwnedFd::from(theirs)).spawn()?;
        drop(command);
        // It has seen the usual modes.
        ours.read_exact(&mut [0])?;
        let mode = Self { usual: termios::tcgetattr(io::stdin())?, janitor: (janitor, ours), needs_reset: true };
        mode.renew().map(|()| mode)
    }

    /// A shell sets its own modes when a signal stops us.
    pub fn renew(&self) -> io::Result<()> {
        Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw(&self.usual))?)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // What the terminal has answered to the guest's questions must not reach the user's shell.
        termios::tcflush(io::stdin(), termios::QueueSelector::IFlush).ok();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.usual).ok();
        if self.needs_reset {
            reset_screen();
        }
        self.janitor.0.kill().and_then(|()| self.janitor.0.wait()).ok();
    }
}

fn raw(usual: &Termios) -> Termios {
    let mut raw = usual.clone();
    raw.make_raw();
    raw
}

fn reset_screen() {
    // Not through the standard output's lock, which a thread that is held up may have.
    rustix::io::write(io::stdout(), SCREEN_RESET.as_bytes()).ok();
}

/// The janitor's whole life. Its standard error is the socket.
pub fn restore_after_parent() -> io::Result<()> {
    // Out of the reach of the terminal's signals, and of its rule against changes from the background.
    rustix::process::setsid()?;
    let (usual, mut parent) =
        (termios::tcgetattr(io::stdin())?, UnixStream::from(io::stderr().as_fd().try_clone_to_owned()?));
    parent.write_all(&[0])?;
    io::copy(&mut parent, &mut io::sink()).ok();
    // A shell that has been quicker has modes of its own there.
    let flags = |modes: &Termios| (modes.input_modes, modes.output_modes, modes.local_modes);
    if flags(&termios::tcgetattr(io::stdin())?) == flags(&raw(&usual)) {
        termios::tcsetattr(io::stdin(), OptionalActions::Flush, &usual)?;
    }
    reset_screen();
    Ok(())
}
