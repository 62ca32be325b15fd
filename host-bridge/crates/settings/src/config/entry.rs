//! Typed access to the entries of a TOML document.
//!
//! This is used instead of serde, whose errors quote the offending value, which may be a secret.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use vmtool_base::user::expand_home;

/// An error in a config file, and its position.
pub(super) struct ParseError {
    /// The position in the file, in bytes.
    pub offset: usize,
    /// What is wrong, and how to fix it.
    pub problem: String,
}

/// A key with its value, or with one item of its list.
pub(super) struct TomlEntry<'a> {
    pub key: &'a str,
    value: &'a DeValue<'a>,
    /// The value's position in the file, in bytes.
    offset: usize,
}

impl<'a> TomlEntry<'a> {
    fn new(key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { key, value: value.get_ref(), offset: value.span().start }
    }

    /// Returns the entries of `table` in the file's order, so that the first error in the file is the one reported.
    pub fn all_in(table: &'a DeTable<'a>) -> Vec<Self> {
        let mut entries: Vec<_> = table.iter().map(|(key, value)| Self::new(key.get_ref(), value)).collect();
        entries.sort_by_key(|entry| entry.offset);
        entries
    }

    /// Returns an error at this entry's position.
    pub fn error(&self, problem: String) -> ParseError {
        ParseError { offset: self.offset, problem }
    }

    /// Returns the error that this entry's value does not have the `expected` form.
    pub fn must_be(&self, expected: &str) -> ParseError {
        self.error(format!("`{}` must be {expected}", self.key))
    }

    /// Returns the error that this entry's key is not one of the `valid_keys` of `table`.
    pub fn unknown_key(&self, table: &str, valid_keys: &str) -> ParseError {
        self.error(format!("unknown key `{}` in {table}; the valid keys are {valid_keys}", self.key))
    }

    /// Returns the value, if it is a string.
    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    /// Returns the value, if it is an integer that is not negative.
    pub fn unsigned(&self) -> Option<u64> {
        let number = self.value.as_integer()?;
        u64::from_str_radix(number.as_str(), number.radix()).ok()
    }

    pub fn boolean(&self) -> Result<bool, ParseError> {
        self.value.as_bool().ok_or_else(|| self.must_be("true or false, without quotes"))
    }

    /// Returns the choice that the value names.
    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, ParseError> {
        if let Some(&(_, choice)) = choices.iter().find(|(name, _)| Some(*name) == self.text()) {
            return Ok(choice);
        }
        let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
        Err(self.must_be(&format!("one of {}", names.join(", "))))
    }

    /// Parses a number or a string with the parser of the corresponding flag.
    pub fn parse_like_flag<T>(&self, parse: fn(&str) -> Result<T, String>) -> Result<T, ParseError> {
        let parsed = match self.value {
            DeValue::String(text) => parse(text),
            DeValue::Integer(number) => parse(&number.to_string()),
            DeValue::Float(number) => parse(number.as_str()),
            _ => return Err(self.must_be(&format!("a number, or a value of --{} in quotes", self.key))),
        };
        parsed.map_err(|problem| self.error(format!("`{}`: {problem}", self.key)))
    }

    /// Returns the value as an absolute path, with `~` expanded.
    pub fn path(&self, home: &Path) -> Result<PathBuf, ParseError> {
        let text = self.text().filter(|text| !text.contains('\0'));
        self.expand_path(Path::new(text.unwrap_or_default()), home)
    }

    /// Expands `~` in a path that was taken from this entry, and checks that the result is absolute.
    pub fn expand_path(&self, path: &Path, home: &Path) -> Result<PathBuf, ParseError> {
        let expanded = expand_home(path, home);
        if !expanded.is_absolute() {
            return Err(self.error(format!("a path in `{}` must be in quotes and start with / or ~/", self.key)));
        }
        Ok(expanded)
    }

    /// Parses each item of a list.
    pub fn list<T>(&self, parse_item: impl Fn(&Self) -> Result<T, ParseError>) -> Result<Vec<T>, ParseError> {
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list, written [\"...\", \"...\"]"))?;
        items.iter().map(|item| parse_item(&Self::new(self.key, item))).collect()
    }

    /// Returns the entries of a table. If the value is not a table, the error suggests `[header]`.
    pub fn table(&self, header: &str) -> Result<Vec<Self>, ParseError> {
        let entries = self.value.as_table().map(Self::all_in);
        entries.ok_or_else(|| self.must_be(&format!("a table: write [{header}], and its keys on the lines below")))
    }
}
