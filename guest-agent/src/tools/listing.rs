//! The result of grep, find and ls: rows up to the byte cap, then notices about what was left out.

use serde_json::{Map, Value, json};
use vmtool_protocol::tool::ToolResult;

use super::javascript;
use super::truncation::{Head, MAX_BYTES, format_size};

/// JavaScript's largest exact integer, which `details` gives as the line cap when there is none.
pub const UNLIMITED: usize = (1 << 53) - 1;

/// How a tool words its result.
#[derive(Debug)]
pub struct Wording {
    /// The whole text when there are no rows.
    pub nothing: &'static str,
    /// What the limit counts.
    pub items: &'static str,
    /// What to try besides a higher limit.
    pub advice: &'static str,
    /// The field of `details` that holds a limit that was reached.
    pub limit_field: &'static str,
}

/// A `limit` argument as a count of at least 1.
pub fn item_limit(argument: Option<f64>, default: usize) -> usize {
    argument.map_or(default, |limit| javascript::index(limit).max(1))
}

#[derive(Debug)]
pub struct Listing {
    wording: &'static Wording,
    limit: usize,
    items: usize,
    overflowed: bool,
    rows: Head,
    has_rows: bool,
    notices: Vec<String>,
    details: Map<String, Value>,
}

impl Listing {
    pub fn new(wording: &'static Wording, limit: usize) -> Self {
        let (rows, notices, details) = Default::default();
        Self { wording, limit, items: 0, overflowed: false, rows, has_rows: false, notices, details }
    }

    pub fn is_full(&self) -> bool {
        self.items >= self.limit
    }

    /// Whether an item came after the last one allowed.
    pub fn overflowed(&self) -> bool {
        self.overflowed
    }

    /// Counts one more item, and says whether it is within the limit.
    pub fn admit(&mut self) -> bool {
        self.overflowed = self.is_full();
        self.items += usize::from(!self.overflowed);
        !self.overflowed
    }

    /// Adds the row that `parts` make up.
    pub fn push_row(&mut self, parts: &[&str]) {
        if self.has_rows {
            self.rows.push("\n");
        }
        self.has_rows = true;
        parts.iter().for_each(|part| self.rows.push(part));
    }

    /// Adds a notice after those about the limit and the cap, and optionally sets a flag in `details`.
    pub fn add_notice(&mut self, notice: String, flag: Option<&str>) {
        self.notices.push(notice);
        self.details.extend(flag.map(|name| (name.to_owned(), Value::Bool(true))));
    }

    pub fn finish(mut self) -> ToolResult {
        let Wording { nothing, items, advice, limit_field } = self.wording;
        let mut notices = Vec::new();
        if self.overflowed {
            let (limit, double) = (self.limit, self.limit.saturating_mul(2));
            notices.push(format!("{limit} {items} limit reached. Use limit={double} for more{advice}"));
            self.details.insert((*limit_field).to_owned(), limit.into());
        }
        let cut = self.rows.truncate(UNLIMITED);
        if cut.truncated {
            notices.push(format!("{} limit reached", format_size(MAX_BYTES)));
            self.details.insert("truncation".to_owned(), json!(cut));
        }
        notices.append(&mut self.notices);

        let mut text = if self.has_rows { cut.content } else { (*nothing).to_owned() };
        if !notices.is_empty() {
            text.push_str(&format!("\n\n[{}]", notices.join(". ")));
        }
        ToolResult { details: (!self.details.is_empty()).then(|| self.details.into()), ..ToolResult::text(text) }
    }
}
