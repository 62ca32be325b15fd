//! Finds the assignments in a dotenv file.
//!
//! The format has no standard, and its readers disagree on where a quoted value ends. A line inside a value must not be
//! taken for an assignment, since its "key" would be a part of a secret. So a line counts only if all of them agree.

use zeroize::Zeroizing;

/// One `KEY=value` of a dotenv file.
pub(super) struct Assignment<'t> {
    pub is_exported: bool,
    pub key: &'t str,
    /// The value's first line, without quotes or a comment. It is `None` if the whole value is empty.
    pub value: Option<&'t str>,
}

/// A way to find the end of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    /// A quote ends at the next quote of its kind.
    Node,
    /// A backslash escapes the next character inside any quotes.
    Python,
    /// A backslash escapes outside single quotes, a line end too, and one quoted part can follow another.
    Shell,
}

const QUOTES: [char; 3] = ['"', '\'', '`'];

/// Returns the text of a file with plain line ends and no byte order mark, or `None` if it is not text.
///
/// The text holds secrets, so it is built without intermediate copies, and is wiped when it is dropped.
pub(super) fn decode(bytes: &[u8]) -> Option<Zeroizing<String>> {
    // One invalid byte becomes a character of three.
    let mut text = Zeroizing::new(String::with_capacity(3 * bytes.len()));
    let mut previous = None;
    let mut push = |character: char| match (previous.replace(character), character) {
        (Some('\r'), '\n') => {}
        (_, '\r') => text.push('\n'),
        _ => text.push(character),
    };
    let mut push_utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        for decoded in char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)) {
            push(decoded.unwrap_or(char::REPLACEMENT_CHARACTER));
        }
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => push_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => push_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            for chunk in rest.utf8_chunks() {
                let invalid = chunk.invalid().first().map(|_| char::REPLACEMENT_CHARACTER);
                chunk.valid().chars().chain(invalid).for_each(&mut push);
            }
        }
    }
    (!text.contains('\0')).then_some(text)
}

/// Returns the assignments in `text`, in order.
pub(super) fn assignments(text: &str) -> Vec<Assignment<'_>> {
    let [node, python, shell] = [Dialect::Node, Dialect::Python, Dialect::Shell].map(|dialect| starts(text, dialect));
    let is_agreed = |start: &usize| python.binary_search(start).is_ok() && shell.binary_search(start).is_ok();
    node.into_iter().filter(is_agreed).filter_map(|start| Some(split(&text[start..])?.0)).collect()
}

/// Returns whether a line is empty or a comment.
pub(super) fn is_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or_default()
}

/// Returns the offset of each line of `text` that starts an assignment in `dialect`.
fn starts(text: &str, dialect: Dialect) -> Vec<usize> {
    let mut starts = Vec::new();
    let mut rest = text;
    let mut follows_stray_line = false;
    while !rest.is_empty() {
        let line = first_line(rest);
        let found = split(rest).filter(|(assignment, _)| !could_end_base64(line, assignment, follows_stray_line));
        follows_stray_line = found.is_none() && !is_blank(line);
        let mut end = rest;
        if let Some((_, from_value)) = &found {
            starts.push(text.len() - rest.len());
            end = skip_value(from_value, dialect);
        }
        // A PEM block is often pasted without quotes. One that is not closed runs to the end of the file.
        let bare = found.map_or(line, |(_, from_value)| first_line(from_value));
        if bare.trim_start().starts_with("-----BEGIN ") {
            end = rest.find("-----END ").map_or("", |at| &rest[at..]);
        }
        rest = end.split_once('\n').map_or("", |(_, next)| next);
    }
    starts
}

/// Parses the line that starts `text` as an assignment. Also returns all of `text` from the value on.
fn split(text: &str) -> Option<(Assignment<'_>, &str)> {
    let (left, right) = first_line(text).split_once('=')?;
    let exported = left.trim().strip_prefix("export").filter(|key| key.starts_with([' ', '\t']));
    let key = exported.unwrap_or(left).trim();
    let is_key = key.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && key.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
    let written = right.trim_start();
    let value = match written.chars().next() {
        Some(quote) if QUOTES.contains(&quote) => {
            written[1..].split(quote).next().filter(|_| !written[1..].starts_with(quote))
        }
        _ => right.split(" #").next().map(str::trim).filter(|value| !value.is_empty()),
    };
    let from_value = &text[left.len() + 1 + right.len() - written.len()..];
    is_key.then_some((Assignment { is_exported: exported.is_some(), key, value }, from_value))
}

/// Returns whether a line such as `c2VjcmV0IQ=` may be the padded end of an encoded value instead of an empty variable.
fn could_end_base64(line: &str, Assignment { key, value, .. }: &Assignment<'_>, follows_stray_line: bool) -> bool {
    let has = |test: fn(&u8) -> bool| key.as_bytes().iter().any(test);
    let is_plain_name = !(has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase))
        && (key.contains('_') || !has(u8::is_ascii_digit));
    line.trim().trim_end_matches('=') == *key && (value.is_some() || follows_stray_line || !is_plain_name)
}

/// Returns the rest of `text` after the quoted parts of the value that starts it.
fn skip_value(mut text: &str, dialect: Dialect) -> &str {
    if dialect != Dialect::Shell {
        return skip_quoted(text, dialect).unwrap_or(text);
    }
    // To the other readers, a quote in the middle of a bare value is an ordinary character, as in `it's`.
    let is_quoted = text.starts_with(QUOTES);
    loop {
        let mut characters = text.chars();
        match characters.next() {
            None | Some('\n') => return text,
            Some(' ' | '\t') if is_quoted => return text,
            Some('\\') => drop(characters.next()),
            Some(_) => {}
        }
        text = is_quoted.then(|| skip_quoted(text, dialect)).flatten().unwrap_or(characters.as_str());
    }
}

/// Returns the rest of `text` after the quoted part that starts it, or `None` if there is none or it is never closed.
fn skip_quoted(text: &str, dialect: Dialect) -> Option<&str> {
    let mut characters = text.chars();
    let quote = characters.next().filter(|first| QUOTES.contains(first))?;
    let has_escapes = dialect == Dialect::Python || (dialect == Dialect::Shell && quote != '\'');
    loop {
        match characters.next()? {
            '\\' if has_escapes => drop(characters.next()),
            character if character == quote => return Some(characters.as_str()),
            _ => {}
        }
    }
}
