//! Parses the common options of sudo.

use std::ffi::OsString;

/// How `-s` or `-i` starts a shell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ShellMode {
    Plain,
    Login,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Arguments {
    pub user: String,
    pub group: Option<String>,
    pub shell: Option<ShellMode>,
    pub keeps_environment: bool,
    /// The names that `--preserve-env=` lists, separated by commas.
    pub kept_variables: String,
    pub sets_home: bool,
    /// The `NAME=VALUE` words before the command.
    pub variables: Vec<(String, String)>,
    pub command: Vec<OsString>,
}

/// Each supported option's long name and letter.
const OPTIONS: [(&str, char); 14] = [
    ("user", 'u'),
    ("group", 'g'),
    ("prompt", 'p'),
    ("shell", 's'),
    ("login", 'i'),
    ("preserve-env", 'E'),
    ("set-home", 'H'),
    ("non-interactive", 'n'),
    ("stdin", 'S'),
    ("askpass", 'A'),
    ("reset-timestamp", 'k'),
    ("remove-timestamp", 'K'),
    ("validate", 'v'),
    ("list", 'l'),
];
const LETTERS_WITH_VALUE: &str = "ugp";

impl Arguments {
    /// Returns `None` if there is nothing to run, because the caller only asks whether it may use sudo.
    pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Option<Self>, String> {
        let mut words = words.peekable();
        let mut parsed = Self { user: "root".to_owned(), ..Self::default() };
        let mut given = String::new();
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = word.to_string_lossy();
            if word == "--" {
                break;
            }
            for (letter, value) in split_options(&word)? {
                let value = match value {
                    None if LETTERS_WITH_VALUE.contains(letter) => {
                        Some(words.next().ok_or(format!("-{letter} needs a value"))?.to_string_lossy().into_owned())
                    }
                    value => value,
                };
                parsed.apply(letter, value);
                given.push(letter);
            }
        }
        while let Some((name, value)) = words.peek().and_then(|word| word.to_str()?.split_once('=')) {
            parsed.variables.push((name.to_owned(), value.to_owned()));
            words.next();
        }
        parsed.command = words.collect();
        let only_asks = given.contains(['l', 'v', 'K']) || (given.contains('k') && parsed.command.is_empty());
        Ok((!only_asks).then_some(parsed))
    }

    fn apply(&mut self, letter: char, value: Option<String>) {
        match (letter, value) {
            ('u', Some(user)) => self.user = user,
            ('g', group) => self.group = group,
            ('E', Some(names)) => self.kept_variables += &format!(",{names}"),
            ('E', None) => self.keeps_environment = true,
            ('H', _) => self.sets_home = true,
            ('s', _) => self.shell = Some(ShellMode::Plain),
            ('i', _) => self.shell = Some(ShellMode::Login),
            // The others are about passwords, of which there are none.
            _ => {}
        }
    }
}

/// Returns the letter of each option in one word, with its value if the word holds that too.
fn split_options(word: &str) -> Result<Vec<(char, Option<String>)>, String> {
    let unsupported = || format!("vmtool's built-in sudo does not support {word}; install the sudo package for that");
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value.to_owned())));
        let (_, letter) = OPTIONS.iter().find(|(known, _)| *known == name).ok_or_else(unsupported)?;
        return Ok(vec![(*letter, value)]);
    }
    let mut options = Vec::new();
    for (index, letter) in word.char_indices().skip(1) {
        if !OPTIONS.iter().any(|(_, known)| *known == letter) {
            return Err(unsupported());
        }
        let rest = &word[index + 1..];
        if LETTERS_WITH_VALUE.contains(letter) && !rest.is_empty() {
            options.push((letter, Some(rest.to_owned())));
            break;
        }
        options.push((letter, None));
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Option<Arguments>, String> {
        Arguments::parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn options_end_at_the_command() {
        let parsed = parse("-nHu postgres --preserve-env=A,B X=1 psql -u Y=2").unwrap().unwrap();
        assert_eq!((&*parsed.user, parsed.sets_home, &*parsed.kept_variables), ("postgres", true, ",A,B"));
        assert_eq!(parsed.variables, [("X".to_owned(), "1".to_owned())]);
        assert_eq!(parsed.command, ["psql", "-u", "Y=2"]);
    }

    #[test]
    fn a_value_may_be_attached() {
        for line in ["-iuada", "--login --user=ada", "--user ada -i --"] {
            let parsed = parse(line).unwrap().unwrap();
            assert_eq!((&*parsed.user, parsed.shell), ("ada", Some(ShellMode::Login)), "{line}");
        }
    }

    #[test]
    fn a_question_runs_nothing() {
        for line in ["-v", "-n -l apt-get", "-k"] {
            assert_eq!(parse(line), Ok(None), "{line}");
        }
    }

    #[test]
    fn an_unknown_option_is_refused_by_name() {
        assert!(parse("-é id").unwrap_err().contains("does not support -é"));
    }
}
