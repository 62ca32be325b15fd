//! Text for people.

use std::error::Error;

/// An error with all its causes.
pub fn describe(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Text from the guest, without the control characters that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|character| !character.is_control() || matches!(character, '\n' | '\t')).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(super::printable("a\x1b[2J\r\u{9b}b\n"), "a[2Jb\n");
    }
}
