//! The `.netrc` file, in which pip, uv, Go and git look for passwords. The guest's copy has only the entries whose
//! passwords are secrets of the session.

use super::reader::Reader;
use crate::env::Login;

pub(super) fn read(reader: &mut Reader) {
    let host = reader.host_path("NETRC").unwrap_or_else(|| reader.home(".netrc"));
    let guest = reader.guest_path("NETRC").unwrap_or_else(|| reader.home(".netrc"));
    reader.carry(&host, &guest, |reader, text| {
        let kept = parse(text).into_iter().filter_map(|(machine, login)| {
            let Login { user, password } = reader.login(None, Some(&format!("https://{machine}")), &login)?;
            let field = |name, value: String| if value.is_empty() { value } else { format!(" {name} {value}") };
            Some(format!("machine {machine}{}{}\n", field("login", user), field("password", password)))
        });
        Some(kept.collect())
    });
}

/// Returns each machine with its login. The `default` entry is for no particular host, and ends the list.
fn parse(text: &str) -> Vec<(&str, Login)> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut words = lines.flat_map(str::split_whitespace).map(|word| word.trim_matches('"'));
    let mut entries: Vec<(&str, Login)> = Vec::new();
    while let Some(keyword) = words.next().filter(|keyword| *keyword != "default") {
        match (keyword, entries.last_mut()) {
            ("machine", _) => entries.extend(words.next().map(|machine| (machine, Login::default()))),
            ("login", Some((_, login))) => login.user = words.next().unwrap_or_default().to_owned(),
            ("password", Some((_, login))) => login.password = words.next().unwrap_or_default().to_owned(),
            _ => {}
        }
    }
    entries
}
