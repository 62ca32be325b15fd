//! Turns an event into one line of bounded length, which cannot control a terminal.

use std::fmt::{self, Write};

use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

/// The first character of a line that a helper process writes for its parent to relay: ASCII's record separator.
pub const RELAY_MARK: char = '\x1e';
/// The length in bytes at which an event's text is cut. A shorter line is written to a pipe in one piece.
const MAX_TEXT: usize = 2000;

/// What precedes an event's text.
pub enum LineFormat {
    /// The time, the level, and this label of the process.
    Log(String),
    /// [`RELAY_MARK`] and the level. The parent adds the rest.
    Relayed,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for LineFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let fields = extensions.get::<FormattedFields<DefaultFields>>().map_or("", |fields| fields);
            write!(text, "{}{{{fields}}}: ", span.name())?;
        }
        context.format_fields(Writer::new(&mut text), event)?;

        let level = event.metadata().level();
        match self {
            Self::Log(process) => {
                SystemTime.format_time(&mut line)?;
                write!(line, " {level:>5} {process} ")?;
            }
            Self::Relayed => write!(line, "{RELAY_MARK}{level} ")?,
        }
        writeln!(line, "{}", escape(&text))
    }
}

/// Spells out every character that is not printable, and cuts the result to [`MAX_TEXT`].
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if escaped.len() >= MAX_TEXT {
            return escaped + "...";
        }
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_start_a_line_or_control_a_terminal() {
        assert_eq!(escape("a\x1b[2J\r\n\u{9b}\u{202e}'é'"), r"a\u{1b}[2J\r\n\u{9b}\u{202e}'é'");
    }

    #[test]
    fn long_text_is_cut() {
        assert!(escape(&"\x1b".repeat(1 << 20)).len() < MAX_TEXT + 20);
    }
}
