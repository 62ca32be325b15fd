//! Maven's `settings.xml` files. Maven's cache records the id of the repository that each file came from, so the guest
//! needs the same mirrors and repositories to use it.

use std::path::{Path, PathBuf};

use roxmltree::{Document, Node};

use super::Ecosystem;
use super::reader::{Allowlist, Reader};
use crate::env::Login;

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Maven),
    registries: "mirrors/mirror/url profiles/profile/*epositories/*/url",
    others: "
        offline interactiveMode pluginGroups/pluginGroup activeProfiles/activeProfile
        mirrors/mirror/id mirrors/mirror/mirrorOf mirrors/mirror/mirrorOfLayouts mirrors/mirror/layout
        mirrors/mirror/blocked profiles/profile/id profiles/profile/activation/activeByDefault
        profiles/profile/activation/jdk profiles/profile/*epositories/*/id profiles/profile/*epositories/*/layout
        profiles/profile/*epositories/*/*/enabled profiles/profile/*epositories/*/*/*Policy",
};
/// The same for a mirror that only blocks repositories, and whose address is never contacted.
const BLOCKING_MIRROR: Allowlist = Allowlist { ecosystem: None, ..ALLOWLIST };
/// The elements that Maven refuses if they have no `url`.
const NEED_URL: [&str; 3] = ["mirror", "repository", "pluginRepository"];

pub(super) fn read(reader: &mut Reader) {
    let global = global_file(reader).filter(|_| reader.settings.image().is_none());
    for file in global.into_iter().chain([reader.home(".m2/settings.xml")]) {
        reader.carry(&file, &file, filter);
    }
}

/// Returns the settings of the Maven on `PATH`, unless they are in a system tree, where the guest has the file itself.
fn global_file(reader: &Reader) -> Option<PathBuf> {
    let program = reader.settings.find_program("mvn")?.canonicalize().ok()?;
    let file = program.ancestors().nth(2)?.join("conf/settings.xml").canonicalize().ok()?;
    let is_in_system = ["/usr", "/opt", "/nix", "/gnu"].iter().any(|tree| file.starts_with(Path::new(tree)));
    (!is_in_system).then_some(file)
}

fn filter(reader: &mut Reader, text: &str) -> Option<String> {
    let document = Document::parse(text).ok()?;
    let root = document.root_element();
    let kept = filter_children(reader, &ALLOWLIST, &[], root);
    let servers = root.descendants().filter(|node| node.tag_name().name() == "server");
    let servers: String = servers.filter_map(|server| filter_server(reader, root, server)).collect();
    let servers = if servers.is_empty() { servers } else { element("servers", &servers) };
    Some(if kept.is_empty() && servers.is_empty() { kept } else { element("settings", &(kept + &servers)) })
}

/// Returns the XML of those children of `parent`, whose key is `parents`, that may reach the guest.
fn filter_children(reader: &mut Reader, allowlist: &Allowlist, parents: &[&str], parent: Node) -> String {
    let mut kept = String::new();
    for child in parent.children().filter(Node::is_element) {
        let name = child.tag_name().name();
        let key = [parents, &[name]].concat();
        let content = if child.first_element_child().is_some() {
            let is_blocking = text_of(child, "blocked") == Some("true");
            filter_children(reader, if is_blocking { &BLOCKING_MIRROR } else { allowlist }, &key, child)
        } else {
            escape(&reader.value(allowlist, &key, child.text().unwrap_or_default().trim()).unwrap_or_default())
        };
        if !content.is_empty() && (!NEED_URL.contains(&name) || content.contains("<url>")) {
            kept += &element(name, &content);
        }
    }
    kept
}

/// Records the login of a `server`, and returns its XML if the password has a placeholder.
fn filter_server(reader: &mut Reader, root: Node, server: Node) -> Option<String> {
    let id = text_of(server, "id")?;
    let [user, password] = ["username", "password"].map(|name| reader.expand(text_of(server, name)?));
    // A password in braces is encrypted, and only Maven can use it.
    let login = Login { user: user?, password: password.filter(|password| !password.starts_with('{'))? };
    let mut with_same_id = root.descendants().filter(|node| text_of(*node, "id") == Some(id));
    let url = with_same_id.find_map(|node| text_of(node, "url")).and_then(|url| reader.expand(url));
    let Login { user, password } = reader.login(Some(Ecosystem::Maven), url.as_deref(), &login)?;
    let fields = [("id", id), ("username", &user), ("password", &password)];
    Some(element("server", &fields.map(|(name, text)| element(name, &escape(text))).concat()))
}

fn text_of<'d>(parent: Node<'d, '_>, name: &str) -> Option<&'d str> {
    Some(parent.children().find(|child| child.tag_name().name() == name)?.text()?.trim())
}

fn element(name: &str, content: &str) -> String {
    format!("<{name}>{content}</{name}>\n")
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
