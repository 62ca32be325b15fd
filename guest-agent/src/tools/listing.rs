//! Builds the result of `grep`, `find` and `ls`: rows up to the byte limit, then notices about what was left out.

use serde_json::{Map, Value, json};
use vmtool_protocol::tool::ToolResult;

use super::javascript;
use super::truncation::{HeadBuffer, MAX_BYTES, format_size};

/// The parts of a listing's wording that differ between the tools.
#[derive(Debug)]
pub struct ListingText {
    /// The whole text when there are no rows.
    pub when_empty: &'static str,
    /// The plural noun for what the limit counts, such as "matches".
    pub items: &'static str,
    /// What to suggest besides a higher limit. It is appended to that sentence.
    pub advice: &'static str,
    /// The key under which `details` reports the limit, if it was reached.
    pub limit_details_key: &'static str,
}

/// Converts a `limit` argument to a count of at least 1.
pub fn item_limit(argument: Option<f64>, default: usize) -> usize {
    argument.map_or(default, |limit| javascript::to_index(limit).max(1))
}

/// A result that is being built.
///
/// Items, which count towards the limit, are tracked separately from rows, because `grep` shows context around a match.
#[derive(Debug)]
pub struct Listing {
    wording: &'static ListingText,
    limit: usize,
    item_count: usize,
    exceeded_limit: bool,
    rows: HeadBuffer,
    has_rows: bool,
    notices: Vec<String>,
    details: Map<String, Value>,
}

impl Listing {
    pub fn new(wording: &'static ListingText, limit: usize) -> Self {
        Self {
            wording,
            limit,
            item_count: 0,
            exceeded_limit: false,
            rows: HeadBuffer::default(),
            has_rows: false,
            notices: Vec::new(),
            details: Map::new(),
        }
    }

    /// Whether the number of items has reached the limit.
    pub fn is_full(&self) -> bool {
        self.item_count >= self.limit
    }

    /// Whether there was at least one more item than the limit allows.
    pub fn exceeded_limit(&self) -> bool {
        self.exceeded_limit
    }

    /// Counts one more item, and returns whether it is within the limit.
    pub fn count_item(&mut self) -> bool {
        if self.is_full() {
            self.exceeded_limit = true;
            return false;
        }
        self.item_count += 1;
        true
    }

    /// Adds a row that consists of `parts` joined together.
    pub fn push_row(&mut self, parts: &[&str]) {
        if self.has_rows {
            self.rows.push("\n");
        }
        self.has_rows = true;
        for part in parts {
            self.rows.push(part);
        }
    }

    /// Adds a notice after those about the item and byte limits, and optionally sets a flag in `details`.
    pub fn add_notice(&mut self, notice: String, flag: Option<&str>) {
        self.notices.push(notice);
        if let Some(flag) = flag {
            self.details.insert(flag.to_owned(), Value::Bool(true));
        }
    }

    /// Returns the rows, followed by all notices in one pair of brackets.
    pub fn finish(mut self) -> ToolResult {
        let ListingText { when_empty, items, advice, limit_details_key } = self.wording;
        let mut notices = Vec::new();
        if self.exceeded_limit {
            let limit = self.limit;
            let double = limit.saturating_mul(2);
            notices.push(format!("{limit} {items} limit reached. Use limit={double} for more{advice}"));
            self.details.insert((*limit_details_key).to_owned(), limit.into());
        }
        // A listing has no limit on lines, which Pi's `details` express with this number.
        let truncation = self.rows.truncate(javascript::MAX_SAFE_INTEGER);
        if truncation.truncated {
            notices.push(format!("{} limit reached", format_size(MAX_BYTES)));
            self.details.insert("truncation".to_owned(), json!(truncation));
        }
        notices.append(&mut self.notices);

        let mut text = if self.has_rows { truncation.content } else { (*when_empty).to_owned() };
        if !notices.is_empty() {
            text.push_str(&format!("\n\n[{}]", notices.join(". ")));
        }
        ToolResult { details: (!self.details.is_empty()).then(|| self.details.into()), ..ToolResult::text(text) }
    }
}
