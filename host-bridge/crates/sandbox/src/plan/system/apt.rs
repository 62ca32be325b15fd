//! Copies the host's APT sources without their credentials, and names the package lists that belong to them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use vmtool_protocol::setup::SystemFile;
use vmtool_settings::env::secret_in;

/// The characters that APT writes as `%xx` in the name of a list.
const QUOTED_IN_NAMES: &str = "\\|{}[]<>\"^~_=!@#$%^&*";
const MIRROR_LIST_SCHEME: &str = "mirror+file:";

/// The sources that the guest gets.
#[derive(Default)]
pub struct Sources {
    pub files: Vec<SystemFile>,
    /// The repositories' URIs, without credentials.
    uris: Vec<String>,
}

impl Sources {
    /// Reads the world-readable sources in APT's settings folder.
    pub fn read(folder: &Path) -> Self {
        let in_folder =
            |name| fs::read_dir(folder.join(name)).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut sources = Self::default();
        for path in in_folder("sources.list.d").chain(in_folder("mirrors")).chain([folder.join("sources.list")]) {
            let separator = match path.extension().and_then(|extension| extension.to_str()) {
                Some("list") => "\n",
                Some("sources") => "\n\n",
                _ => continue,
            };
            let is_public = path.metadata().is_ok_and(|stat| stat.is_file() && stat.mode() & 0o004 != 0);
            if is_public && let (Ok(bytes), Some(path)) = (fs::read(&path), path.to_str()) {
                let content = sources.clean(&String::from_utf8_lossy(&bytes), separator);
                sources.files.push(SystemFile { path: path.to_owned(), content, mode: 0o644 });
            }
        }
        sources
    }

    /// Returns a glob for each repository's files in APT's folder of lists.
    pub fn list_globs(&self) -> Vec<String> {
        let glob = |uri: &String| {
            let location = uri.split_once(':').map_or("", |(_, rest)| rest.strip_prefix("//").unwrap_or(rest));
            let quote = |c: char| match c {
                '/' => "_".to_owned(),
                '?' | ',' => "?".to_owned(),
                c if QUOTED_IN_NAMES.contains(c) => format!("%{:02x}", u32::from(c)),
                c => c.to_string(),
            };
            location.trim_end_matches('/').chars().map(quote).collect::<String>() + "_*"
        };
        self.uris.iter().map(glob).collect()
    }

    /// Removes the comments and the user names and passwords from a file whose entries are divided by `separator`. An
    /// entry that seems to have a token anywhere else is left out.
    fn clean(&mut self, text: &str, separator: &str) -> String {
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with('#'));
        let text: Vec<_> = lines.map(|line| line.split(" #").next().unwrap_or_default().trim_end()).collect();
        let mut cleaned = String::new();
        for entry in text.join("\n").split(separator).filter(|entry| !entry.trim().is_empty()) {
            let entry: String = entry.split_inclusive(char::is_whitespace).map(without_user).collect();
            let is_uri =
                |word: &&str| word.contains("://") || word.starts_with("file:") || word.starts_with(MIRROR_LIST_SCHEME);
            let uris: Vec<_> = entry.split_whitespace().filter(is_uri).map(str::to_owned).collect();
            if secret_in(&entry).is_none() && !uris.iter().any(|uri| may_hold_token(uri)) {
                self.uris.extend(uris);
                cleaned += &(entry + separator);
            }
        }
        cleaned
    }
}

/// Removes `USER:PASSWORD@` from a word that is a URI.
fn without_user(word: &str) -> String {
    match word.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
        Some((scheme, rest)) => format!("{scheme}://{rest}"),
        None => word.to_owned(),
    }
}

/// Whether a URI has a query, or a long run of letters and digits that looks random.
fn may_hold_token(uri: &str) -> bool {
    let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let looks_random = |run: &[u8]| run.len() >= 12 && run.chunk_by(|a, b| class(a) == class(b)).count() > 4;
    let is_uuid =
        |segment: &str| segment.len() == 36 && segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    uri.contains('?')
        || uri.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()).any(looks_random)
        || uri.split('/').any(is_uuid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_sources_lose_their_credentials() {
        let text = "\u{feff}# old: made-up\r\ndeb [arch=amd64] https://ada:made/up@apt.test/my_repo/ stable main # made-up\r\n\
            deb https://apt.test/mAdE0uPt0kEn1234/a stable main\ndeb http://snapshots.test/20250520T000000Z stable main";
        let mut sources = Sources::default();
        assert_eq!(
            sources.clean(text, "\n"),
            "deb [arch=amd64] https://apt.test/my_repo/ stable main\ndeb http://snapshots.test/20250520T000000Z stable main\n"
        );
        assert_eq!(sources.list_globs(), ["apt.test_my%5frepo_*", "snapshots.test_20250520T000000Z_*"]);
    }

    #[test]
    fn a_stanza_with_a_token_is_left_out_whole() {
        let text = "Types: deb\nURIs: https://apt.test/a?key=made-up\nSuites: a\n \nTypes: deb\n# note\nURIs: mirror+file:///etc/apt/mirrors/b.list\n";
        let mut sources = Sources::default();
        assert_eq!(sources.clean(text, "\n\n"), "Types: deb\nURIs: mirror+file:///etc/apt/mirrors/b.list\n\n");
        assert_eq!(sources.list_globs(), ["_etc_apt_mirrors_b.list_*"]);
    }
}
