//! Chooses the harmless value that takes the place of a real one.
//!
//! Every result is a fixed text. It shows only which kind of value the real one is, so that a program which checks its
//! settings still starts.

/// The schemes of the URLs that are masked as URLs, each with a user, a password and a database.
#[rustfmt::skip]
const DATABASE_SCHEMES: [&str; 15] = [
    "postgres", "postgresql", "postgresql+asyncpg", "postgresql+psycopg", "postgresql+psycopg2", "mysql", "mysql2",
    "mysql+pymysql", "mariadb", "mongodb", "mssql", "sqlserver", "clickhouse", "amqp", "amqps",
];
/// The schemes of the URLs that are masked with only a host.
const PLAIN_SCHEMES: [&str; 10] = ["http", "https", "ws", "wss", "redis", "rediss", "smtp", "smtps", "nats", "grpc"];
/// Many programs refuse a signing key of fewer than 32 characters.
const LONG_TEXT: &str = "masked-by-vmtool-000000000000000";

/// Returns a harmless value of the same kind as `value`. It needs no quotes in any dialect.
pub(super) fn harmless(key: &str, value: &str) -> String {
    let key = key.to_ascii_uppercase();
    let is_about = |words: &[&str]| words.contains(&key.rsplit(['_', '.', '-']).next().unwrap_or_default());
    let scheme = value.split_once("://").map(|(scheme, _)| scheme);
    let known = |schemes: &[&'static str]| schemes.iter().copied().find(|known| Some(*known) == scheme);
    if let Some(scheme) = known(&DATABASE_SCHEMES) {
        return format!("{scheme}://masked:masked@localhost/masked");
    }
    if let Some(scheme) = known(&PLAIN_SCHEMES) {
        return format!("{scheme}://localhost");
    }
    let unsigned = value.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
    let is_number = digits.peek().is_some() && digits.all(|byte| byte.is_ascii_digit());
    let is_boolean = ["true", "false", "yes", "no", "on", "off"].iter().any(|word| value.eq_ignore_ascii_case(word));
    let text = match scheme {
        Some("mongodb+srv") => "mongodb://masked:masked@localhost/masked",
        Some("sqlite") => "sqlite:///:memory:",
        _ if is_boolean => "false",
        _ if is_number && is_about(&["PORT"]) => "8080",
        _ if is_number => "1",
        _ if value.starts_with('{') => "{}",
        _ if value.starts_with('[') => "[]",
        _ if is_about(&["ENV", "ENVIRONMENT"]) => "development",
        _ if is_about(&["HOST", "HOSTNAME"]) => "localhost",
        _ if is_about(&["EMAIL"]) => "masked@example.invalid",
        _ if is_about(&["SECRET", "KEY", "TOKEN", "SALT"]) => LONG_TEXT,
        _ if key.ends_with("LOG_LEVEL") => "info",
        _ => "masked",
    };
    text.to_owned()
}
