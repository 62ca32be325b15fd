//! The value of `--remote`.

use std::fmt;
use std::str::FromStr;

/// A command, such as `ssh HOST`, that carries standard input and output to the remote machine. An empty one stands for
/// this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transport {
    text: String,
    words: Vec<String>,
}

impl Transport {
    /// Whether there is no command, so that the VM runs on this machine.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Returns the command's first word and the others. Both are empty if there is no command.
    pub fn program_and_arguments(&self) -> (&str, &[String]) {
        match self.words.split_first() {
            Some((program, arguments)) => (program, arguments),
            None => ("", &[]),
        }
    }
}

impl FromStr for Transport {
    type Err = String;

    /// Splits `text` into words as a shell would, but expands nothing.
    fn from_str(text: &str) -> Result<Self, String> {
        let words = shlex::split(text).ok_or("a quote is not closed; write a command such as 'ssh HOST'")?;
        Ok(Self { text: text.to_owned(), words })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
