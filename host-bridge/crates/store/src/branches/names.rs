//! Chooses the names of the branches that a merge creates, and remembers where it left them.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;

const VERSION: u32 = 1;
const FILE: &str = "branches.json";
/// The most bytes that a part of a name keeps, so that two parts and a suffix fit into a file's name.
const MAX_PART_SIZE: usize = 100;

/// Turns any text into something that git accepts within one component of a branch's name, and that no shell expands.
pub fn sanitize(text: &str) -> String {
    let words = text.split(|character: char| !character.is_alphanumeric() && !"._".contains(character));
    let joined = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    let short = &joined[..joined.floor_char_boundary(MAX_PART_SIZE)];
    let clean =
        short.split('.').filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".").replace(".lock", "-lock");
    if clean.is_empty() { "branch".to_owned() } else { clean }
}

/// Whether git could not have both refs, on a file system that ignores case.
pub fn collide(one: &Path, other: &Path) -> bool {
    let fold = |part: &std::ffi::OsStr| part.to_string_lossy().to_lowercase();
    one.iter().zip(other).all(|(one, other)| one == other || fold(one) == fold(other))
}

/// Returns the names that a branch can take, best first: `fork/STEM`, `fork/STEM-2` and so on.
///
/// Git cannot have those beside a branch called `fork`. With `is_prefix_taken`, they start with `fork-` instead.
pub fn candidates(stem: &str, is_prefix_taken: bool) -> impl Iterator<Item = String> {
    let first = format!("fork{}{stem}", if is_prefix_taken { '-' } else { '/' });
    [first.clone()].into_iter().chain((2_u32..).map(move |number| format!("{first}-{number}")))
}

/// Identifies what a branch on the host was made from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The fork's name. A fork that was copied from another has that one's records too, but not its branches.
    pub fork: String,
    /// The git folder's path on the host.
    pub repository: String,
    /// `HEAD`, or the full name of the fork's branch or of another worktree's `HEAD`.
    pub source: String,
}

#[derive(Serialize, Deserialize)]
struct Placement {
    #[serde(flatten)]
    origin: Origin,
    branch: String,
    commit: String,
}

/// Where the merges of a fork have left branches, oldest first. It is stored among the fork's trusted files.
///
/// Earlier places are kept, since a branch is back at one of them after a merge was undone or killed.
#[derive(Serialize, Deserialize)]
pub struct Placements {
    version: u32,
    placed: Vec<Placement>,
    #[serde(skip)]
    file: PathBuf,
}

impl Placements {
    pub fn load(merges_folder: &Path) -> io::Result<Self> {
        let file = merges_folder.join(FILE);
        let stored: Option<Self> = stored::read_versioned(&file, VERSION)
            .map_err(|error| io::Error::other(format!("cannot read {}: {error}", file.display())))?;
        Ok(Self { version: VERSION, placed: stored.map(|stored| stored.placed).unwrap_or_default(), file })
    }

    /// Returns each branch and commit at which a merge has left `origin`, newest first.
    pub fn of<'p>(&'p self, origin: &'p Origin) -> impl Iterator<Item = (&'p String, &'p String)> {
        self.placed
            .iter()
            .rev()
            .filter(move |place| place.origin == *origin)
            .map(|place| (&place.branch, &place.commit))
    }

    /// Stores that `branch` is about to be set to `commit`.
    pub fn add(&mut self, origin: &Origin, branch: &str, commit: &str) -> io::Result<()> {
        self.placed.push(Placement { origin: origin.clone(), branch: branch.to_owned(), commit: commit.to_owned() });
        stored::write_atomically(&self.file, serde_json::to_string_pretty(self)? + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_becomes_a_plain_name_that_git_accepts() {
        let long = "é".repeat(300);
        let cases =
            [("fix/ä_1.2", "fix-ä_1.2"), ("$(x);`y`", "x-y"), ("..a..b.lock", "a.b-lock"), ("@{\u{1b}", "branch")];
        for (text, expected) in cases.into_iter().chain([(&*long, &long[..MAX_PART_SIZE])]) {
            assert_eq!(sanitize(text), expected);
            let name = format!("refs/heads/fork/{expected}");
            assert!(std::process::Command::new("git").args(["check-ref-format", &name]).status().unwrap().success());
        }
    }

    #[test]
    fn placements_of_version_1_stay_readable() {
        let placements = Placements::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1").as_ref()).unwrap();
        let origin = Origin { fork: "login".into(), repository: "/project/.git".into(), source: "HEAD".into() };
        let found: Vec<_> =
            placements.of(&origin).map(|(branch, commit)| format!("{branch} {}", &commit[..4])).collect();
        assert_eq!(found, ["fork/login 0123"]);
    }

    #[test]
    fn a_name_collides_with_its_folders_and_with_other_cases() {
        let collides = |other: &str| collide("refs/heads/fork/a".as_ref(), other.as_ref());
        assert!(["refs/heads/fork", "refs/heads/fork/a/b", "refs/heads/Fork/A"].into_iter().all(collides));
        assert!(!["refs/heads/fork/ab", "refs/heads/fork-a", "refs/tags/fork/a"].into_iter().any(collides));
    }
}
