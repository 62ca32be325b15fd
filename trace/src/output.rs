//! Decides where a process's traces go, and copies a helper's traces into its parent's log.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::format::{LineFormat, RELAY_MARK};

/// The environment variable that names the most detailed level to trace.
pub const LEVEL_VARIABLE: &str = "VMTOOL_LOG";
/// The environment variable that names a file to append traces to, instead of standard error.
pub const FILE_VARIABLE: &str = "VMTOOL_LOG_FILE";
/// The environment variable by which a parent asks for traces that it can [`relay`]. Its value is the level.
const RELAY_VARIABLE: &str = "VMTOOL_LOG_RELAY";

/// Why tracing cannot start.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The level is not known.
    #[error("{LEVEL_VARIABLE} is {0:?}, which is not a level; use off, error, warn, info, debug or trace")]
    Level(String),
    /// The log file cannot be opened.
    #[error("cannot open the trace log {}; set {FILE_VARIABLE} to a file that you can write and that is not a symlink", .0.display())]
    File(PathBuf, #[source] io::Error),
}

/// Starts tracing if the environment asks for it. `role` says which of vmtool's processes this is.
pub fn start_from_environment(role: &str) -> Result<(), TraceError> {
    if let Ok(level) = env::var(RELAY_VARIABLE) {
        return start_relayed(&level);
    }
    let level = parse_level(&env::var_os(LEVEL_VARIABLE).unwrap_or_default().to_string_lossy())?;
    if level == LevelFilter::OFF {
        return Ok(());
    }
    let writer = match env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => {
            // The file may be in the workspace, where an earlier guest could have left a symlink or a FIFO in its place.
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let file = File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(&path);
            BoxMakeWriter::new(file.map_err(|error| TraceError::File(path.into(), error))?)
        }
        None => BoxMakeWriter::new(io::stderr),
    };
    install(level, LineFormat::Log(format!("{role}[{}]", std::process::id())), writer);
    Ok(())
}

/// Starts tracing to standard error, in the form that [`relay`] reads.
pub fn start_relayed(level: &str) -> Result<(), TraceError> {
    install(parse_level(level)?, LineFormat::Relayed, BoxMakeWriter::new(io::stderr));
    Ok(())
}

fn parse_level(text: &str) -> Result<LevelFilter, TraceError> {
    match text.trim() {
        "" => Ok(LevelFilter::OFF),
        name => name.parse().map_err(|_| TraceError::Level(text.to_owned())),
    }
}

fn install(level: LevelFilter, format: LineFormat, writer: BoxMakeWriter) {
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(format).with_writer(writer);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("vmtool", level)).init();
}

/// The most detailed level that this process traces, or `None` if tracing is off.
pub fn level() -> Option<Level> {
    LevelFilter::current().into_level()
}

/// If this process is tracing, asks the vmtool that `command` starts to trace too. Its standard error must then be passed
/// through [`relay`].
pub fn request_relay(command: &mut Command) {
    if let Some(level) = level() {
        command.env(RELAY_VARIABLE, level.as_str());
    }
}

/// Copies a line of a helper's output into this process's log, if it is a trace, and returns whether it was.
///
/// The line is not trusted: it is escaped, and labelled with `source` whatever it claims.
pub fn relay(source: &str, line: &str) -> bool {
    let parts = line.strip_prefix(RELAY_MARK).and_then(|rest| rest.trim_end().split_once(' '));
    let Some((Ok(level), text)) = parts.map(|(level, text)| (level.parse(), text)) else { return false };
    match level {
        Level::ERROR => tracing::error!("{source}: {text}"),
        Level::WARN => tracing::warn!("{source}: {text}"),
        Level::INFO => tracing::info!("{source}: {text}"),
        Level::DEBUG => tracing::debug!("{source}: {text}"),
        Level::TRACE => tracing::trace!("{source}: {text}"),
    }
    true
}
