//! Parses the parameters of a request, and deals with those that its method does not have.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use jsonrpsee::core::RpcResult;
use jsonrpsee::types::{ErrorCode, ErrorObjectOwned, Params};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use vmtool_base::sync::lock;
use vmtool_base::text;

/// The most unknown parameters that one client is told about.
const MAX_NOTICES: usize = 32;

/// The parameters of a method that takes none.
#[derive(Deserialize)]
pub struct NoParams {}

/// One client's rule for unknown parameters.
#[derive(Default)]
pub struct UnknownParams {
    /// Whether they are errors, as in version 2 of the protocol.
    are_errors: AtomicBool,
    /// The notices so far, each of which is given once.
    given: Mutex<BTreeSet<String>>,
}

impl UnknownParams {
    pub fn make_errors(&self, are_errors: bool) {
        self.are_errors.store(are_errors, Ordering::Relaxed);
    }

    /// Fails, or else calls `notify`, if `method` has been given the parameters `unknown`.
    pub fn check(&self, method: &str, unknown: &[String], notify: impl Fn(&str)) -> RpcResult<()> {
        for name in unknown {
            // The parser writes a `?` for each optional value on the way to a nested parameter.
            let name = text::excerpt(&name.replace("?.", ""));
            if self.are_errors.load(Ordering::Relaxed) {
                return Err(invalid(format!("{method} has no parameter `{name}`")));
            }
            let notice = format!("{method} has no parameter `{name}`, so it was ignored");
            let mut given = lock(&self.given);
            if given.len() < MAX_NOTICES && given.insert(notice.clone()) {
                notify(&notice);
            }
        }
        Ok(())
    }
}

/// Parses `params`, and also returns the names in them that `T` does not have.
pub fn parse<T: DeserializeOwned>(params: &Params<'_>) -> RpcResult<(T, Vec<String>)> {
    let mut unknown = Vec::new();
    let mut json = serde_json::Deserializer::from_str(params.as_str().unwrap_or("{}"));
    let parsed = serde_ignored::deserialize(&mut json, |path| unknown.push(path.to_string()));
    let to_error = |error: serde_json::Error| {
        ErrorObjectOwned::owned(
            ErrorCode::InvalidParams.code(),
            ErrorCode::InvalidParams.message(),
            Some(error.to_string()),
        )
    };
    Ok((parsed.map_err(to_error)?, unknown))
}

/// Returns JSON-RPC's error for a bad parameter.
pub fn invalid(message: impl ToString) -> ErrorObjectOwned {
    ErrorObjectOwned::owned(ErrorCode::InvalidParams.code(), message.to_string(), None::<()>)
}
