//! Turns a path that the model gave a tool into a path in the guest.
//!
//! The translation is purely textual, and never touches the host's disk. It is a convenience and not a security
//! boundary, because the guest opens the result in its own file system.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use vmtool_protocol::setup::WORKSPACE;

use crate::workdir::keeps_workspace_path;

/// Why a `file://` URL is not a valid path. Each message starts with Node's wording, which is what Pi's own tools
/// report.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    /// A `file://` URL names another machine.
    #[error("File URL host must be \"localhost\" or empty on linux; write file:///path, with three slashes")]
    ForeignHost,
    /// A `file://` URL holds `%2F`.
    #[error("File URL path must not include encoded / characters; write / for %2F")]
    UrlEncodedSlash,
    /// A `file://` URL holds an escape that is cut short or is not UTF-8.
    #[error("URI malformed: each % must start an escape of UTF-8 text; write %25 for a percent sign")]
    UrlEscape,
}

/// The translation of paths for one workspace.
#[derive(Clone, Debug)]
pub struct PathMap {
    /// The components of each path that stands for the workspace, with Unicode spaces replaced by ASCII ones.
    spellings: Vec<Vec<String>>,
    guest_home: String,
    /// The guest path of the workspace to which paths are translated.
    workdir: String,
}

impl PathMap {
    /// `host_workspace` holds every absolute path that leads to the workspace on the host: the canonical one first, and
    /// then any that go through a symlink.
    pub fn new(host_workspace: Vec<PathBuf>, guest_home: PathBuf, workdir: &str) -> Self {
        // `/workspace` is a spelling too. Otherwise, if the host workspace were `/`, it would become
        // `/workspace/workspace`.
        let guest_spelling = keeps_workspace_path(workdir).then_some(Path::new(WORKSPACE));
        let spellings = host_workspace.iter().map(PathBuf::as_path).chain(guest_spelling);
        let guest_home = guest_home.to_string_lossy().into_owned();
        let mut map = Self { spellings: Vec::new(), guest_home, workdir: workdir.to_owned() };
        for spelling in spellings.filter(|spelling| spelling.is_absolute()) {
            map.add_spelling(spelling);
        }
        map
    }

    /// Makes one more absolute path stand for the workspace.
    pub fn add_spelling(&mut self, spelling: &Path) {
        self.spellings.push(normalize(&spelling.to_string_lossy()).into_iter().map(with_plain_spaces).collect());
    }

    /// Returns the absolute, normalised guest path for `given`, which is interpreted as Pi's own tools would.
    ///
    /// Do not apply it to its own result. If the host workspace is under `/workspace`, a result can look like a host
    /// path, and would be translated again.
    pub fn to_guest(&self, given: &str) -> Result<String, PathError> {
        let spaced = with_plain_spaces(given);
        let path = spaced.strip_prefix('@').unwrap_or(&spaced);
        let guest_path = if let Some(url) = path.strip_prefix("file://") {
            self.translate(&file_url_path(url)?)
        } else if path.starts_with('/') {
            self.translate(path)
        } else if let Some(rest) = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            format!("{}{rest}", self.guest_home)
        } else {
            format!("{}/{path}", self.workdir)
        };
        Ok(format!("/{}", normalize(&guest_path).join("/")))
    }

    /// Returns the guest path for a path that a program has given. A relative one starts at the workspace, and no character
    /// has a special meaning.
    pub fn to_guest_exactly(&self, given: &str) -> String {
        if given.starts_with('/') { given.to_owned() } else { format!("{}/{given}", self.workdir) }
    }

    /// Like [`Self::forms_of`], for a result of [`Self::to_guest_exactly`].
    pub fn forms_of_exact(&self, guest_path: &str) -> Vec<String> {
        self.forms_of(&format!("/{}", normalize(&self.translate(guest_path)).join("/")))
    }

    /// Returns the forms in which the policy matches a result of [`Self::to_guest`]. For a path in the workspace, they
    /// include the relative one, and the one below `/workspace` whatever the workdir is.
    pub fn forms_of(&self, guest_path: &str) -> Vec<String> {
        let mut forms = vec![guest_path.to_owned()];
        if let Ok(relative) = Path::new(guest_path).strip_prefix(&self.workdir) {
            let relative = relative.to_string_lossy();
            forms.push(format!("{WORKSPACE}/{relative}").trim_end_matches('/').to_owned());
            forms.extend((!relative.is_empty()).then(|| relative.into_owned()));
        }
        forms
    }

    /// Replaces the longest spelling of the workspace that is a prefix of `absolute` with the workdir.
    fn translate(&self, absolute: &str) -> String {
        let components = normalize(absolute);
        let comparable: Vec<String> = components.iter().copied().map(with_plain_spaces).collect();
        let longest = self.spellings.iter().filter(|spelling| comparable.starts_with(spelling)).map(Vec::len).max();
        match longest.and_then(|length| components.get(length..)) {
            Some(rest) => format!("{}/{}", self.workdir, rest.join("/")),
            None => absolute.to_owned(),
        }
    }
}

/// Returns the components of an absolute path, with `.` and `..` resolved textually.
fn normalize(absolute: &str) -> Vec<&str> {
    let mut components = Vec::new();
    for component in absolute.split('/') {
        match component {
            "" | "." => {}
            ".." => {
                components.pop();
            }
            name => components.push(name),
        }
    }
    components
}

/// Replaces Unicode spaces with ASCII ones, as Pi does in paths.
fn with_plain_spaces(text: &str) -> String {
    text.replace(|c| matches!(c, '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{205f}' | '\u{3000}'), " ")
}

/// Returns the path of a file URL by the rules of the URL standard, given the text after `file://`.
fn file_url_path(after_scheme: &str) -> Result<String, PathError> {
    let url = after_scheme.trim_end_matches(|c| c <= ' ').replace(['\t', '\n', '\r'], "").replace('\\', "/");
    let location = url.split(['?', '#']).next().unwrap_or_default();
    let (host, path) = location.split_once('/').unwrap_or((location, ""));
    if !host.is_empty() && !host.eq_ignore_ascii_case("localhost") {
        return Err(PathError::ForeignHost);
    }
    for escape in path.split('%').skip(1) {
        match escape.as_bytes() {
            [b'2', b'f' | b'F', ..] => return Err(PathError::UrlEncodedSlash),
            [high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {}
            _ => return Err(PathError::UrlEscape),
        }
    }
    let decoded = percent_decode_str(path).decode_utf8().map_err(|_| PathError::UrlEscape)?;
    Ok(format!("/{decoded}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NAME: &str = "[a-z][a-z0-9._-]{0,6}";

    fn map(spellings: &[&str]) -> PathMap {
        PathMap::new(spellings.iter().map(PathBuf::from).collect(), "/home/guest".into(), WORKSPACE)
    }

    #[track_caller]
    fn assert_maps(workspace: &[&str], cases: &[(&str, &str)]) {
        for (given, expected) in cases {
            assert_eq!(map(workspace).to_guest(given).as_deref(), Ok(*expected), "given {given:?}");
        }
    }

    #[test]
    fn paths_are_read_as_pi_reads_them() {
        let cases = [
            ("src/a.ts", "/workspace/src/a.ts"),
            ("@src/a.ts", "/workspace/src/a.ts"),
            ("@@scope", "/workspace/@scope"),
            ("/srv/app/src/a.ts", "/workspace/src/a.ts"),
            ("@//srv/./app/", "/workspace"),
            ("/srv/other/../app/a", "/workspace/a"),
            ("", "/workspace"),
            ("/etc/passwd", "/etc/passwd"),
            ("../x", "/x"),
            ("../../..", "/"),
            ("~", "/home/guest"),
            ("@~/.ssh/id_rsa", "/home/guest/.ssh/id_rsa"),
            ("~ada/x", "/workspace/~ada/x"),
            ("a\u{202f}b ", "/workspace/a b "),
            ("file:///srv/app/a%20b.ts?x=%#y", "/workspace/a b.ts"),
            ("file://LocalHost/srv/app/%2e%2E/x", "/srv/x"),
            ("file:///a\\b%C2%A0c ", "/a/b\u{a0}c"),
            ("file://", "/"),
        ];
        assert_maps(&["/srv/app"], &cases);
    }

    #[test]
    fn paths_lead_to_the_workdir() {
        let map = PathMap::new(vec!["/srv/app".into()], "/home/guest".into(), "/srv/app");
        for (given, expected) in [("a", "/srv/app/a"), ("/workspace/a", "/srv/app/a"), ("../b", "/srv/b")] {
            assert_eq!(map.to_guest(given).as_deref(), Ok(expected));
        }
        assert_eq!(map.forms_of("/srv/app/a"), ["/srv/app/a", "/workspace/a", "a"]);
    }

    #[test]
    fn a_workdir_below_workspace_is_not_translated_again() {
        let map = PathMap::new(vec!["/workspace/app".into()], "/home/guest".into(), "/workspace/app");
        for path in ["/workspace/app/a", "/workspace/other"] {
            assert_eq!(map.to_guest(path).as_deref(), Ok(path));
        }
    }

    #[test]
    fn malformed_file_urls_are_refused() {
        for (given, error) in [
            ("file://src/a.ts", PathError::ForeignHost),
            ("file:///a%2fb", PathError::UrlEncodedSlash),
            ("file:///100%", PathError::UrlEscape),
            ("file:///%ff", PathError::UrlEscape),
        ] {
            assert_eq!(map(&["/srv/app"]).to_guest(given), Err(error), "given {given:?}");
        }
    }

    #[test]
    fn a_host_workspace_under_the_guest_workspace_path_is_translated_once() {
        let cases = [
            ("/workspace/proj/a", "/workspace/a"),
            ("/workspace/proj/proj/a", "/workspace/proj/a"),
            ("proj/a", "/workspace/proj/a"),
            ("/workspace/a", "/workspace/a"),
        ];
        assert_maps(&["/workspace/proj"], &cases);
    }

    #[test]
    fn the_guest_workspace_path_always_names_the_workspace() {
        assert_maps(&["/workspace"], &[("/workspace/workspace/a", "/workspace/workspace/a"), ("a", "/workspace/a")]);
        assert_maps(&["/"], &[("/workspace/a", "/workspace/a"), ("/etc/a", "/workspace/etc/a")]);
    }

    #[test]
    fn a_workspace_may_hold_a_unicode_space() {
        let cases = [("/my\u{a0}app/a", "/workspace/a"), ("file:///my%C2%A0app/a", "/workspace/a")];
        assert_maps(&["/my\u{a0}app"], &cases);
    }

    proptest! {
        #[test]
        fn a_sibling_with_the_same_prefix_is_left_alone(suffix in "[a-z0-9. _-]{1,5}", name in NAME) {
            let sibling = format!("/srv/app{suffix}/{name}");
            prop_assert_eq!(map(&["/srv/app"]).to_guest(&sibling)?, sibling);
        }

        #[test]
        fn a_name_that_starts_with_two_dots_stays_inside(name in "\\.\\.[a-z.]{1,5}") {
            let expected = format!("/workspace/{name}");
            prop_assert_eq!(&map(&["/srv/app"]).to_guest(&name)?, &expected);
            prop_assert_eq!(&map(&["/srv/app"]).to_guest(&format!("/srv/app/{name}"))?, &expected);
        }

        #[test]
        fn two_dots_undo_one_name(names in prop::collection::vec(NAME, 0..5)) {
            let back = format!("{}/{}", names.join("/"), "../".repeat(names.len()));
            let map = map(&["/srv/app"]);
            prop_assert_eq!(map.to_guest(&format!("/srv/app/{back}x"))?, "/workspace/x");
            prop_assert_eq!(map.to_guest(&format!("/srv/app/{back}../x"))?, "/srv/x");
            prop_assert_eq!(map.to_guest(&format!("./{back}../x"))?, "/x");
        }

        #[test]
        fn every_result_is_absolute_and_normal(given in "(@|~|file://|/srv/app)?(/|\\.|\\.\\.|%2e|\\PC){0,12}") {
            if let Ok(path) = map(&["/srv/app"]).to_guest(&given) {
                prop_assert!(path.starts_with('/'));
                prop_assert!(path == "/" || path.split('/').skip(1).all(|name| !["", ".", ".."].contains(&name)));
            }
        }

        #[test]
        fn both_names_of_a_workspace_behind_a_symlink_agree(name in NAME) {
            let folder = tempfile::tempdir()?;
            let link = folder.path().join("link");
            std::fs::create_dir(folder.path().join("real"))?;
            std::os::unix::fs::symlink("real", &link)?;
            // The host's disk must play no part, so this link is not followed.
            std::os::unix::fs::symlink("..", link.join(&name))?;
            let spellings = vec![link.canonicalize()?, link];
            let map = PathMap::new(spellings.clone(), "/home/guest".into(), WORKSPACE);
            for spelling in spellings {
                prop_assert_eq!(map.to_guest(&spelling.join(&name).to_string_lossy())?, format!("/workspace/{name}"));
            }
        }
    }
}
