//! Turns the text of the config file into a [`Config`].
//!
//! It walks the TOML tree itself, because serde's messages quote the offending value, which may be a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use vmtool_base::names::is_valid_name;
use vmtool_base::user::expand_home;

use super::network::{parse_network, parse_secrets};
use super::rules::{parse_guard, parse_policy};
use super::state::{parse_guest_dirs, parse_image, parse_projects};
use super::undo::parse_undo;
use super::{Backend, Config, EnvConfig, EnvMode, Mount, parse_cpus, parse_disk, parse_memory, parse_timeout};

const VERSION: u64 = 1;
const KEYS: &str = "version, workspace, force-workspace, backend, cpus, memory, disk, timeout, root, read-only, \
    strict-sync, mounts, toolchains, image, guest-dirs, remote, projects, env, guard, policy, network, secrets, undo";
const ENV_KEYS: &str = "mode, allow, deny, set";
const BACKENDS: [(&str, Backend); 3] = [("auto", Backend::Auto), ("kvm", Backend::Kvm), ("qemu", Backend::Qemu)];
const ENV_MODES: [(&str, EnvMode); 2] = [("denylist", EnvMode::Denylist), ("allowlist", EnvMode::Allowlist)];

/// What is wrong, and at which byte of the text.
pub(super) struct Mistake {
    pub offset: usize,
    pub problem: String,
}

pub(super) fn parse(text: &str, home: &Path) -> Result<Config, Mistake> {
    let document = DeTable::parse(text).map_err(|error| Mistake {
        offset: error.span().map_or(0, |span| span.start),
        problem: format!("{}; write TOML, such as memory = \"2G\", with text in quotes", error.message()),
    })?;
    let entries = entries_of(document.get_ref());
    // First, since a newer file's keys would otherwise be reported as typing mistakes.
    if let Some(version) = entries.iter().find(|entry| entry.key == "version") {
        check_version(version)?;
    }
    let mut config = Config::default();
    for entry in entries {
        match entry.key {
            "version" => {}
            "workspace" => config.workspace = Some(entry.path(home)?),
            "force-workspace" => config.force_workspace = Some(entry.boolean()?),
            "backend" => config.backend = Some(entry.one_of(&BACKENDS)?),
            "cpus" => config.cpus = Some(entry.like_flag(parse_cpus)?),
            "memory" => config.memory = Some(entry.like_flag(parse_memory)?),
            "disk" => config.disk = Some(entry.like_flag(parse_disk)?),
            "timeout" => config.timeout = Some(entry.like_flag(parse_timeout)?),
            "root" => config.root = Some(entry.boolean()?),
            "read-only" => config.read_only = Some(entry.boolean()?),
            "strict-sync" => config.strict_sync = Some(entry.boolean()?),
            "mounts" => config.mounts = entry.list(|item| item.mount(home))?,
            "toolchains" => config.toolchains = entry.list(|item| item.path(home))?,
            "image" => config.image = Some(parse_image(&entry, home)?),
            "guest-dirs" => config.guest_dirs = parse_guest_dirs(&entry)?,
            "projects" => config.projects = parse_projects(&entry, home)?,
            "remote" => config.remote = Some(entry.like_flag(str::parse)?),
            key @ ("keep" | "remote-workspace") => {
                let cure = "put it under [projects.\"PATH\"] in your own config";
                return Err(entry.mistake(format!("`{key}` is set for each project; {cure}")));
            }
            "env" => config.env = parse_env(&entry)?,
            "guard" => config.guard = parse_guard(&entry)?,
            "policy" => config.policy = parse_policy(&entry)?,
            "network" => parse_network(&entry, &mut config.network)?,
            "undo" => config.undo = parse_undo(&entry)?,
            "secrets" => config.network.secrets = parse_secrets(&entry, home)?,
            key => return Err(entry.mistake(format!("unknown key `{key}`; the valid keys are {KEYS}"))),
        }
    }
    Ok(config)
}

fn check_version(entry: &Entry) -> Result<(), Mistake> {
    let version = entry.value.as_integer().and_then(|number| u64::from_str_radix(number.as_str(), number.radix()).ok());
    match version {
        Some(VERSION) => Ok(()),
        Some(newer) if newer > VERSION => {
            Err(entry.mistake(format!("the file is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool")))
        }
        _ => Err(entry.must_be(&format!("{VERSION}, or be left out"))),
    }
}

fn parse_env(table: &Entry) -> Result<EnvConfig, Mistake> {
    let mut env = EnvConfig::default();
    for entry in table.table("env")? {
        match entry.key {
            "mode" => env.mode = entry.one_of(&ENV_MODES)?,
            "allow" => env.allow = entry.list(Entry::name_pattern)?,
            "deny" => env.deny = entry.list(Entry::name_pattern)?,
            "set" => env.set = parse_variables(&entry)?,
            key => {
                let cure =
                    format!("the valid keys are {ENV_KEYS}; variables go under [env.set], other keys above [env]");
                return Err(entry.mistake(format!("unknown key `{key}` in [env]; {cure}")));
            }
        }
    }
    Ok(env)
}

fn parse_variables(table: &Entry) -> Result<BTreeMap<String, String>, Mistake> {
    let variable = |entry: &Entry| {
        if !is_valid_name(entry.key) {
            return Err(
                entry.mistake("a variable's name cannot be empty or hold = or NUL; write NAME = \"value\"".into())
            );
        }
        let value = entry.value.as_str().filter(|value| !value.contains('\0'));
        Ok((entry.key.to_owned(), value.ok_or_else(|| entry.must_be("text in quotes, without NUL"))?.to_owned()))
    };
    table.table("env.set")?.iter().map(variable).collect()
}

/// The entries in the file's order, so that the first mistake is the one reported.
fn entries_of<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries: Vec<_> = table.iter().map(|(key, value)| Entry::new(key.get_ref(), value)).collect();
    entries.sort_by_key(|entry| entry.offset);
    entries
}

/// A key with its value, or with one item of its list.
pub(super) struct Entry<'a> {
    pub key: &'a str,
    value: &'a DeValue<'a>,
    offset: usize,
}

impl<'a> Entry<'a> {
    fn new(key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { key, value: value.get_ref(), offset: value.span().start }
    }

    pub fn mistake(&self, problem: String) -> Mistake {
        Mistake { offset: self.offset, problem }
    }

    pub fn must_be(&self, form: &str) -> Mistake {
        self.mistake(format!("`{}` must be {form}", self.key))
    }

    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    pub fn boolean(&self) -> Result<bool, Mistake> {
        self.value.as_bool().ok_or_else(|| self.must_be("true or false, without quotes"))
    }

    fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Mistake> {
        let chosen = choices.iter().find(|(name, _)| Some(*name) == self.value.as_str());
        chosen.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.must_be(&format!("one of {}", names.join(", ")))
        })
    }

    /// Hands a number or a text to the parser that the flag uses.
    pub fn like_flag<T>(&self, parse: fn(&str) -> Result<T, String>) -> Result<T, Mistake> {
        let parsed = match self.value {
            DeValue::String(text) => parse(text),
            DeValue::Integer(number) => parse(&number.to_string()),
            DeValue::Float(number) => parse(number.as_str()),
            _ => return Err(self.must_be(&format!("a number, or what --{} takes, in quotes", self.key))),
        };
        parsed.map_err(|problem| self.mistake(format!("`{}`: {problem}", self.key)))
    }

    pub fn path(&self, home: &Path) -> Result<PathBuf, Mistake> {
        let text = self.value.as_str().filter(|text| !text.contains('\0'));
        self.expand(Path::new(text.unwrap_or_default()), home)
    }

    fn mount(&self, home: &Path) -> Result<Mount, Mistake> {
        let mount = self.like_flag(str::parse::<Mount>)?;
        Ok(Mount { host: self.expand(&mount.host, home)?, ..mount })
    }

    pub fn expand(&self, path: &Path, home: &Path) -> Result<PathBuf, Mistake> {
        let expanded = Some(expand_home(path, home)).filter(|path| path.is_absolute());
        expanded
            .ok_or_else(|| self.mistake(format!("a path in `{}` must be in quotes and start with / or ~/", self.key)))
    }

    fn name_pattern(&self) -> Result<String, Mistake> {
        let pattern = self.value.as_str().filter(|pattern| is_valid_name(pattern));
        pattern.map(str::to_owned).ok_or_else(|| self.must_be("a list of names without values, such as [\"ACME_*\"]"))
    }

    pub fn list<T>(&self, parse_item: impl Fn(&Self) -> Result<T, Mistake>) -> Result<Vec<T>, Mistake> {
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list, written [\"...\", \"...\"]"))?;
        items.iter().map(|item| parse_item(&Self::new(self.key, item))).collect()
    }

    pub fn table(&self, header: &str) -> Result<Vec<Self>, Mistake> {
        let table = self.value.as_table().map(entries_of);
        table.ok_or_else(|| self.must_be(&format!("a table: write [{header}], and its keys on the lines below")))
    }
}
