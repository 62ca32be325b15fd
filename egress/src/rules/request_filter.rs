//! The part of a rule that narrows a host to some HTTP requests.

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

/// The most rounds of percent-decoding that a server is assumed to apply. A path that is still encoded after
/// that is refused.
const MAX_DECODINGS: usize = 3;

/// Matches HTTP requests by their method and a prefix of their path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestFilter {
    /// The allowed methods, or empty to allow all. `GET` includes `HEAD`.
    pub methods: Vec<String>,
    /// The prefix that the path must have, or empty to allow all. It matches only whole segments.
    pub prefix: String,
}

impl RequestFilter {
    /// Whether it matches a request. `path` must be as it was sent, still percent-encoded, but without its query.
    pub fn matches(&self, method: &str, path: &str) -> bool {
        self.matches_method(method) && self.matches_path(path)
    }

    fn matches_method(&self, method: &str) -> bool {
        let allows = |allowed: &String| allowed == method || (allowed == "GET" && method == "HEAD");
        self.methods.is_empty() || self.methods.iter().any(allows)
    }

    fn matches_path(&self, path: &str) -> bool {
        if self.prefix.is_empty() {
            return true;
        }
        let Some(rest) = path.strip_prefix(&self.prefix) else { return false };
        let is_at_segment_boundary = rest.is_empty() || rest.starts_with('/') || self.prefix.ends_with('/');
        is_at_segment_boundary && !may_contain_dot_dot(path)
    }
}

/// Whether any server could find a `..` segment in `path`, however it decodes, splits and trims it. Such a segment
/// would let a request escape from a prefix.
pub(super) fn may_contain_dot_dot(path: &str) -> bool {
    let mut path = path.as_bytes().to_vec();
    for _ in 0..=MAX_DECODINGS {
        let decoded: Vec<u8> = percent_decode(&path).collect();
        if decoded == path {
            let ends_segment = |byte: &u8| b"/\\;?# ".contains(byte) || byte.is_ascii_control();
            return path.split(ends_segment).any(|segment| segment == b"..");
        }
        path = decoded;
    }
    true
}
