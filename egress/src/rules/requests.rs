//! The part of a rule that narrows a host to some HTTP requests.

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

/// No server decodes a path more often, so one that is still encoded then is refused.
const MAX_DECODINGS: usize = 3;

/// Some methods, on the paths below a prefix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requests {
    /// Empty for all. `GET` includes `HEAD`.
    pub methods: Vec<String>,
    /// Empty for all. It matches whole segments.
    pub prefix: String,
}

impl Requests {
    /// `path` is as it was sent, without its query.
    pub fn cover(&self, method: &str, path: &str) -> bool {
        let is_method = |allowed: &String| allowed == method || (allowed == "GET" && method == "HEAD");
        let is_below = |rest: &str| rest.is_empty() || rest.starts_with('/') || self.prefix.ends_with('/');
        (self.methods.is_empty() || self.methods.iter().any(is_method))
            && (self.prefix.is_empty() || (path.strip_prefix(&self.prefix).is_some_and(is_below) && !may_climb(path)))
    }
}

/// Whether some server would find a `..` in it, however it decodes, splits and trims.
pub(super) fn may_climb(path: &str) -> bool {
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
