//! Finds out which package managers and build tools a project uses, from the names of its files.
//!
//! The project is not trusted, and this runs at every start, so the search is shallow and bounded.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use vmtool_base::names::wildcard_matches;
use vmtool_base::untrusted;

/// A tool, or a family of tools, that a project can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    Node,
    Pnpm,
    Python,
    Cargo,
    Go,
    Maven,
    Gradle,
    PreCommit,
    Playwright,
    /// A build system that has no package cache here, such as CMake.
    OtherBuildSystem,
}

/// How a tool is recognised, and whether it stores the project's absolute path.
struct Signature {
    tool: Tool,
    /// The names of its files and folders, split at white space. `*` stands for any text, and a name that starts with
    /// `/` counts only at the top of the workspace.
    markers: &'static str,
    /// Text that shows its use if one of the [`MANIFESTS`] contains it.
    keyword: Option<&'static str>,
    /// Whether what it builds stops working when the project is reached by another path.
    stores_paths: bool,
}

const fn signature(tool: Tool, markers: &'static str) -> Signature {
    Signature { tool, markers, keyword: None, stores_paths: false }
}

impl Signature {
    const fn keyword(self, keyword: &'static str) -> Self {
        Self { keyword: Some(keyword), ..self }
    }

    const fn stores_paths(self) -> Self {
        Self { stores_paths: true, ..self }
    }
}

const SIGNATURES: &[Signature] = &[
    signature(Tool::Node, "package.json"),
    signature(Tool::Pnpm, "pnpm-lock.yaml pnpm-workspace.yaml").keyword("\"pnpm@").stores_paths(),
    signature(
        Tool::Python,
        "pyproject.toml setup.py setup.cfg requirements*.txt Pipfile uv.lock poetry.lock tox.ini noxfile.py
         environment.yml pixi.toml .python-version .venv pyvenv.cfg /*.py",
    )
    .stores_paths(),
    // `env!("CARGO_MANIFEST_DIR")` ends up in programs, and cargo does not rebuild them when that path differs.
    signature(Tool::Cargo, "Cargo.toml").stores_paths(),
    signature(Tool::Go, "go.mod go.work"),
    signature(Tool::Maven, "pom.xml"),
    signature(Tool::Gradle, "build.gradle build.gradle.kts settings.gradle settings.gradle.kts"),
    signature(Tool::PreCommit, ".pre-commit-config.yaml .pre-commit-config.yml"),
    signature(Tool::Playwright, "playwright.config.*").keyword("playwright"),
    signature(
        Tool::OtherBuildSystem,
        "CMakeLists.txt meson.build configure.ac conanfile.* MODULE.bazel WORKSPACE.bazel Package.swift pubspec.yaml
         *.csproj *.fsproj *.sln *.cabal stack.yaml",
    )
    .stores_paths(),
];

/// The files that are searched for keywords.
const MANIFESTS: &str = "package.json pyproject.toml requirements*.txt";
const MAX_MANIFESTS: usize = 32;
const MAX_MANIFEST_BYTES: u64 = 64 << 10;
/// Folders of dependencies and build output, whose content says nothing about the project.
const SKIPPED_FOLDERS: &str = ".* node_modules vendor third_party target dist __pycache__";
/// How many levels of subfolders are searched. Two reach `packages/NAME` and `apps/NAME`.
const MAX_DEPTH: usize = 2;
const MAX_FOLDERS: usize = 96;
const MAX_ENTRIES_PER_FOLDER: usize = 512;

/// The tools that a project uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProjectTools(BTreeSet<Tool>);

impl ProjectTools {
    /// Searches the top levels of `workspace`. If that is inside the checkout at `top`, the folders between the two count
    /// too. Both paths must be canonical.
    pub fn detect(workspace: &Path, top: Option<&Path>) -> Self {
        let above = workspace.ancestors().skip(1).filter(|folder| top.is_some_and(|top| folder.starts_with(top)));
        let mut pending: VecDeque<_> = [(workspace.to_owned(), 0)].into();
        pending.extend(above.map(|folder| (folder.to_owned(), MAX_DEPTH)));
        let mut tools = Self::default();
        let mut manifests = Vec::new();
        for _ in 0..MAX_FOLDERS {
            let Some((folder, depth)) = pending.pop_front() else { break };
            for (name, is_folder) in sorted_entries(&folder) {
                tools.add_by_marker(&name, depth == 0);
                if !is_folder && is_listed(MANIFESTS, &name) {
                    manifests.push(folder.join(name));
                } else if is_folder && depth < MAX_DEPTH && !is_listed(SKIPPED_FOLDERS, &name) {
                    pending.push_back((folder.join(name), depth + 1));
                }
            }
        }
        tools.add_by_keywords(&manifests);
        tools
    }

    pub fn uses(&self, tool: Tool) -> bool {
        self.0.contains(&tool)
    }

    /// Whether one of the tools stores the project's absolute path.
    pub fn stores_paths(&self) -> bool {
        SIGNATURES.iter().any(|signature| signature.stores_paths && self.uses(signature.tool))
    }

    fn add_by_marker(&mut self, name: &str, is_at_top: bool) {
        let matches = |marker: &str| match marker.strip_prefix('/') {
            Some(marker) => is_at_top && wildcard_matches(marker, name),
            None => wildcard_matches(marker, name),
        };
        for signature in SIGNATURES {
            if !self.uses(signature.tool) && signature.markers.split_ascii_whitespace().any(matches) {
                self.0.insert(signature.tool);
            }
        }
    }

    fn add_by_keywords(&mut self, manifests: &[PathBuf]) {
        for file in manifests.iter().take(MAX_MANIFESTS) {
            let content = untrusted::read_start(file, MAX_MANIFEST_BYTES).unwrap_or_default();
            let text = String::from_utf8_lossy(&content);
            let mentioned = SIGNATURES.iter().filter(|one| one.keyword.is_some_and(|word| text.contains(word)));
            self.0.extend(mentioned.map(|signature| signature.tool));
        }
    }
}

fn is_listed(patterns: &str, name: &str) -> bool {
    patterns.split_ascii_whitespace().any(|pattern| wildcard_matches(pattern, name))
}

/// Returns the names in `folder`, each with whether it is a real folder and not a symlink to one.
fn sorted_entries(folder: &Path) -> Vec<(String, bool)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES_PER_FOLDER);
    let describe =
        |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.file_type().ok()?.is_dir()));
    let mut described: Vec<_> = entries.filter_map(describe).collect();
    described.sort();
    described
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes the files, and detects the tools of the folder `workspace` among them.
    fn detect(files: &[(&str, &str)], workspace: &str) -> Vec<Tool> {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for (name, content) in files {
            fs::create_dir_all(top.join(name).parent().unwrap()).unwrap();
            fs::write(top.join(name), content).unwrap();
        }
        ProjectTools::detect(&top.join(workspace), Some(&top)).0.into_iter().collect()
    }

    #[test]
    fn the_packages_of_a_monorepo_count() {
        let files = [("apps/web/package.json", "{}"), ("services/api/requirements-dev.txt", "pytest-playwright\r\n")];
        assert_eq!(detect(&files, ""), [Tool::Node, Tool::Python, Tool::Playwright]);
    }

    #[test]
    fn the_top_of_the_checkout_counts_for_a_subfolder() {
        let files =
            [("package.json", "\u{feff}{\"packageManager\": \"pnpm@10.0.0\"}"), ("a/b/x", ""), ("c/go.mod", "")];
        assert_eq!(detect(&files, "a/b"), [Tool::Node, Tool::Pnpm]);
    }

    #[test]
    fn dependencies_and_stray_scripts_do_not_count() {
        let files = [("node_modules/a/CMakeLists.txt", ""), ("scripts/release.py", ""), ("a/b/c/pom.xml", "")];
        assert_eq!(detect(&files, ""), []);
    }
}
