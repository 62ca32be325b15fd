//! Decides how long to wait when a registry answers with status 429, Too Many Requests.

use std::time::{Duration, SystemTime};

/// How often one request is repeated.
const MAX_RETRIES: u32 = 3;
/// The longest wait before a retry. A longer one would look like a hang, so the user is told instead.
const MAX_WAIT: Duration = Duration::from_secs(20);

/// Parses a `Retry-After` header, which holds a number of seconds or a date, into the time to wait from `now`.
pub fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let until_date = || Some(httpdate::parse_http_date(value).ok()?.duration_since(now).unwrap_or_default());
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Returns how long to wait after so many `retries`, or `None` to give up. `requested` is the server's `Retry-After`.
pub fn wait_before_retry(retries: u32, requested: Option<Duration>) -> Option<Duration> {
    if retries >= MAX_RETRIES {
        return None;
    }
    Some(requested.unwrap_or(Duration::from_secs(1 << retries))).filter(|wait| *wait <= MAX_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(10);
        for (value, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 1970 00:00:15 GMT", Some(5)),
            ("Thu, 01 Jan 1970 00:00:05 GMT", Some(0)),
            ("-1", None),
        ] {
            assert_eq!(parse_retry_after(value, now), seconds.map(Duration::from_secs), "{value}");
        }
    }

    #[test]
    fn the_waits_double_and_then_end() {
        let waits = [0, 1, 2, 3].map(|retries| wait_before_retry(retries, None).map(|wait| wait.as_secs()));
        assert_eq!(waits, [Some(1), Some(2), Some(4), None]);
    }

    #[test]
    fn the_servers_wait_is_honoured_unless_it_is_long() {
        assert_eq!(wait_before_retry(0, Some(MAX_WAIT)), Some(MAX_WAIT));
        assert_eq!(wait_before_retry(0, Some(MAX_WAIT * 2)), None);
    }
}
