//! Adds rules, secrets and images to the text of a project's file, and keeps the rest of it as the user wrote it.

use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, Value};
use vmtool_egress::rules::Rule;

/// What is to be added to a config file.
#[derive(Default)]
pub struct Additions {
    pub allow_hosts: Vec<Rule>,
    pub secrets: Vec<NewSecret>,
    /// The value for `image`.
    pub image: Option<String>,
    /// Whether to set `docker`.
    pub docker: bool,
    pub docker_images: Vec<String>,
}

/// A new `[secrets.NAME]` table. It says where the value comes from, and cannot hold the value itself.
#[derive(Default)]
pub struct NewSecret {
    pub name: String,
    pub hosts: Vec<String>,
    pub git: Option<String>,
    pub registry: Option<String>,
}

impl Additions {
    pub fn is_empty(&self) -> bool {
        let adds_containers = self.image.is_some() || self.docker || !self.docker_images.is_empty();
        self.allow_hosts.is_empty() && self.secrets.is_empty() && !adds_containers
    }

    /// Returns `text` with the additions, or `None` if it is no valid config.
    pub fn apply_to(&self, text: &str) -> Option<String> {
        if self.is_empty() {
            return Some(text.to_owned());
        }
        let body = text.trim_start_matches('\u{feff}');
        let mut document: DocumentMut = body.replace("\r\n", "\n").parse().ok()?;
        if let Some(image) = &self.image {
            document.insert("image", image.into());
        }
        if self.docker {
            document.insert("docker", true.into());
        }
        for image in &self.docker_images {
            let images = document.entry("docker-images").or_insert(Array::new().into()).as_array_mut()?;
            push_on_new_line(images, image.clone());
        }
        if !self.allow_hosts.is_empty() {
            let network = table_in(&mut document, "network", false)?;
            let rules = network.entry("allow-hosts").or_insert(Array::new().into()).as_array_mut()?;
            for rule in &self.allow_hosts {
                push_on_new_line(rules, rule.to_string());
            }
        }
        for secret in &self.secrets {
            let mut keys = InlineTable::new();
            if !secret.hosts.is_empty() {
                keys.insert("hosts", Value::from_iter(&secret.hosts));
            }
            for (key, url) in [("git", &secret.git), ("registry", &secret.registry)] {
                keys.extend(url.iter().map(|url| (key, url)));
            }
            table_in(&mut document, "secrets", true)?.insert(&secret.name, keys.into_table().into());
        }
        let edited =
            if body.contains("\r\n") { document.to_string().replace('\n', "\r\n") } else { document.to_string() };
        Some(format!("{}{edited}", text.strip_suffix(body)?))
    }
}

/// Returns a top-level table, which is created if it is missing. An implicit one has no heading of its own.
fn table_in<'d>(document: &'d mut DocumentMut, name: &str, is_implicit: bool) -> Option<&'d mut dyn TableLike> {
    let mut new = Table::new();
    new.set_implicit(is_implicit);
    document.entry(name).or_insert(Item::Table(new)).as_table_like_mut()
}

fn push_on_new_line(list: &mut Array, text: String) {
    // What follows the last item, such as a comment, stays on that item's line.
    let mut after_last = list.trailing().as_str().unwrap_or_default().to_owned();
    if let Some(last) = list.iter_mut().last() {
        after_last.insert_str(0, last.decor().suffix().and_then(|suffix| suffix.as_str()).unwrap_or_default());
        last.decor_mut().set_suffix("");
    }
    list.push_formatted(Value::from(text).decorated(format!("{}\n    ", after_last.trim_end()), ""));
    list.set_trailing_comma(true);
    list.set_trailing("\n");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn add_to(text: &str) -> String {
        let secret = NewSecret { name: "T".into(), git: Some("https://b.test".into()), ..NewSecret::default() };
        Additions { allow_hosts: vec!["b.test:443".parse().unwrap()], secrets: vec![secret], ..Additions::default() }
            .apply_to(text)
            .unwrap()
    }

    #[test]
    fn comments_and_line_ends_are_kept() {
        let before = "# Ours\ncpus = 2 # enough\n\n[network]\nallow-hosts = [\n    'a.test' # the API\n]";
        let after = "# Ours\ncpus = 2 # enough\n\n[network]\nallow-hosts = [\n    'a.test', # the API\n    \"b.test:443\",\n]\n\n\
            [secrets.T]\ngit = \"https://b.test\"\n";
        assert_eq!(add_to(before), after);
        let as_on_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(add_to(&as_on_windows(before)), as_on_windows(after));
    }

    #[test]
    fn every_spelling_of_the_tables_takes_the_additions() {
        for text in [
            "network.allow-hosts = ['a.test']\nsecrets.S.hosts = ['a.test']",
            "network = { allow-hosts = ['a.test'] }\nsecrets = { S = { hosts = ['a.test'] } }",
            "[secrets]\nS = { hosts = ['a.test'] }\n[network]\nallow-hosts = ['a.test',]\n[env]\ndeny = []",
        ] {
            let network = Config::parse("file".as_ref(), &add_to(text), "/".as_ref()).unwrap().network;
            assert_eq!((network.allow_hosts.len(), network.secrets.len()), (2, 2), "{text}");
            assert_eq!(network.secrets["T"].hosts, ["b.test:443".parse().unwrap()]);
        }
    }
}
