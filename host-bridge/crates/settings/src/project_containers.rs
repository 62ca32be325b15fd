//! Finds the images that a project's Compose files and its `devcontainer.json` name. The files are not trusted.

use std::path::{Component, Path, PathBuf};

use regex::{Captures, Regex};
use toml::{Table, Value};
use vmtool_base::names::wildcard_matches;
use vmtool_base::untrusted;

use crate::tool_settings::yaml;

const MAX_FILE_SIZE: u64 = 1 << 20;
/// The folders in which projects keep their Compose files.
const COMPOSE_FOLDERS: [&str; 3] = ["", "docker", ".devcontainer"];
const COMPOSE_NAMES: [&str; 3] = ["compose.y*ml", "compose.*.y*ml", "docker-compose*.y*ml"];
const DEVCONTAINER_FILES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];

/// A name in one of the project's files.
#[derive(Debug, PartialEq, Eq)]
pub struct Mention {
    pub name: String,
    /// The file, relative to the workspace.
    pub file: PathBuf,
}

/// What a project's files say about containers.
#[derive(Default)]
pub struct ProjectContainers {
    pub compose_files: Vec<PathBuf>,
    /// The images that the services run, or are built from.
    pub service_images: Vec<Mention>,
    /// The image in which the project is developed.
    pub development_image: Option<Mention>,
    /// The files that are there, but could not be parsed.
    pub malformed: Vec<PathBuf>,
}

impl ProjectContainers {
    /// Reads the files in the canonical `workspace`. It follows no symlink.
    pub fn find(workspace: &Path) -> Self {
        let mut found = Self::default();
        for folder in COMPOSE_FOLDERS {
            let entries = workspace.join(folder).read_dir().into_iter().flatten().flatten();
            let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
            names.retain(|name| COMPOSE_NAMES.iter().any(|pattern| wildcard_matches(pattern, name)));
            names.sort();
            for name in names {
                found.add_compose_file(workspace, Path::new(folder).join(name));
            }
        }
        let read = |name: &str| Some((PathBuf::from(name), read_text(workspace, name.as_ref())?));
        if let Some((file, text)) = DEVCONTAINER_FILES.into_iter().find_map(read) {
            match parse_json_with_comments(&text) {
                Some(json) => {
                    found.development_image = json["image"].as_str().map(|name| Mention { name: name.into(), file })
                }
                None => found.malformed.push(file),
            }
        }
        found
    }

    fn add_compose_file(&mut self, workspace: &Path, file: PathBuf) {
        let Some(text) = read_text(workspace, &file) else { return };
        self.compose_files.push(file.clone());
        let Some(document) = yaml::parse(&text) else { return self.malformed.push(file) };
        let services = document.get("services").and_then(Value::as_table).into_iter().flat_map(Table::values);
        for service in services {
            // With `build`, `image` names the result.
            let Some(build) = lookup(service, "build") else {
                let image = lookup(service, "image").and_then(Value::as_str);
                self.service_images.extend(image.map(|name| Mention { name: with_defaults(name), file: file.clone() }));
                continue;
            };
            let text_of = |key| lookup(build, key).and_then(Value::as_str);
            let context = build.as_str().or(text_of("context")).unwrap_or(".");
            let dockerfile =
                normalise(&file.with_file_name(context).join(text_of("dockerfile").unwrap_or("Dockerfile")));
            if let Some((text, file)) = dockerfile.and_then(|file| Some((read_text(workspace, &file)?, file))) {
                self.service_images
                    .extend(base_images(&text).into_iter().map(|name| Mention { name, file: file.clone() }));
            }
        }
    }
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a tested constant")
}

fn read_text(workspace: &Path, file: &Path) -> Option<String> {
    let bytes = untrusted::read_start(&workspace.join(file), MAX_FILE_SIZE)?;
    Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// Resolves the `.` and `..` in a relative path. Returns `None` if it leads out of the workspace.
fn normalise(path: &Path) -> Option<PathBuf> {
    let mut result = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => result.push(name),
            Component::CurDir => {}
            Component::ParentDir if result.pop() => {}
            _ => return None,
        }
    }
    Some(result)
}

/// Returns the value of `key` in a mapping, or in those that it merges with `<<`.
fn lookup<'v>(mapping: &'v Value, key: &str) -> Option<&'v Value> {
    match mapping {
        Value::Array(merged) => merged.iter().find_map(|one| lookup(one, key)),
        _ => mapping.get(key).or_else(|| lookup(mapping.get("<<")?, key)),
    }
}

/// Replaces each `${NAME:-DEFAULT}` with its default.
fn with_defaults(text: &str) -> String {
    pattern(r"\$\{\w+:?-([^}]*)\}").replace_all(text, "$1").into_owned()
}

/// Returns the images that a Dockerfile's stages start from, with the defaults of its arguments filled in.
fn base_images(dockerfile: &str) -> Vec<String> {
    let variable = pattern(r"\$\{?(\w+)\}?");
    let (mut arguments, mut stages, mut images) = (Vec::new(), vec!["scratch".to_owned()], Vec::new());
    for line in dockerfile.lines() {
        let words: Vec<_> = line.split_whitespace().filter(|word| !word.starts_with("--")).collect();
        match words[..] {
            [keyword, assignment] if keyword.eq_ignore_ascii_case("ARG") => {
                arguments.extend(assignment.split_once('='))
            }
            [keyword, image, ref rest @ ..] if keyword.eq_ignore_ascii_case("FROM") && rest.len() != 1 => {
                let value_of = |found: &Captures| match arguments.iter().find(|(name, _)| *name == &found[1]) {
                    Some((_, value)) => value.trim_matches(['"', '\'']).chars().take(256).collect(),
                    None => found[0].to_owned(),
                };
                let image = variable.replacen(&with_defaults(image), 8, value_of).into_owned();
                if !stages.contains(&image.to_lowercase()) {
                    images.push(image);
                }
                stages.extend(rest.get(1).map(|name| name.to_lowercase()));
            }
            _ => {}
        }
    }
    images
}

/// Parses JSON that may have comments and trailing commas.
fn parse_json_with_comments(text: &str) -> Option<serde_json::Value> {
    let keep_only_strings = |text: &str, removed: &str| {
        pattern(&format!(r#"("(?:[^"\\]|\\.)*")|{removed}"#)).replace_all(text, "$1$2").into_owned()
    };
    serde_json::from_str(&keep_only_strings(&keep_only_strings(text, r"//[^\n]*|/\*(?s:.)*?\*/"), r",(\s*[\]}])")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(files: &[(&str, &str)]) -> ProjectContainers {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
        ProjectContainers::find(&folder.path().canonicalize().unwrap())
    }

    #[test]
    fn the_images_are_those_that_services_run_or_are_built_from() {
        let compose = "x-base: &base\n  image: merged:1\nservices:\n  a:\n    <<: *base\n  b:\n    image: 'db:${TAG:-2}'\n  \
            c:\n    image: result\n    build:\n      context: ../web\n  d:\n    build: ../..\n";
        let dockerfile = "ARG V=3\nFROM --platform=$P base:${V} AS Build\nfrom build\nFROM scratch\n# FROM no\n";
        let found = find(&[("docker/compose.yaml", compose), ("web/Dockerfile", dockerfile)]);
        let names: Vec<_> = found.service_images.iter().map(|image| image.name.as_str()).collect();
        assert_eq!(names, ["merged:1", "db:2", "base:3"]);
    }

    #[test]
    fn a_devcontainer_file_may_have_comments_and_trailing_commas() {
        let text = "// \"image\": \"no\"\n{\"url\": \"https://a,]\", /* a\n*/ \"features\": {\"image\": \"no\",},\n\"image\": \"dev:1\", // a\n}";
        assert_eq!(find(&[(".devcontainer.json", text)]).development_image.unwrap().name, "dev:1");
    }

    #[test]
    fn a_file_whose_aliases_explode_counts_as_malformed() {
        let levels: String = (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)).collect();
        assert_eq!(find(&[("compose.yml", &format!("a0: &a0 x\n{levels}"))]).malformed, [Path::new("compose.yml")]);
    }
}
