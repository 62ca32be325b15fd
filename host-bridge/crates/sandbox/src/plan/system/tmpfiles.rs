//! Finds the folders that packages expect to be made at each boot, from their `tmpfiles.d` rules.

use std::fs;
use std::path::PathBuf;

const RULES: &str = "/usr/lib/tmpfiles.d";

/// Returns those folders under `/run` and `/var`.
pub fn folders() -> Vec<PathBuf> {
    let texts =
        fs::read_dir(RULES).into_iter().flatten().flatten().filter_map(|file| fs::read_to_string(file.path()).ok());
    texts.flat_map(|text| text.lines().filter_map(folder_in).collect::<Vec<_>>()).collect()
}

fn folder_in(rule: &str) -> Option<PathBuf> {
    let mut words = rule.split_ascii_whitespace();
    let (kind, path) = (words.next()?, words.next()?);
    let path = path.strip_prefix("/var").filter(|rest| rest.starts_with("/run/")).unwrap_or(path);
    let is_wanted = ["/run/", "/var/"].iter().any(|top| path.starts_with(top)) && !path.contains(['%', '*']);
    // Programs take systemd's folders as a sign that it is running.
    (kind.starts_with(['d', 'D', 'q', 'Q', 'v']) && is_wanted && !path.starts_with("/run/systemd")).then(|| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_folders_under_run_and_var_count() {
        let rules = "d /run/a 2775 a a -\nD! /var/run/b\nq /var/c\n# d /run/d\nf /run/e\nd /run/systemd/seats\nd /tmp/f\nd /var/log/%m\n";
        let found: Vec<_> = rules.lines().filter_map(folder_in).collect();
        assert_eq!(found, ["/run/a", "/run/b", "/var/c"].map(PathBuf::from));
    }
}
