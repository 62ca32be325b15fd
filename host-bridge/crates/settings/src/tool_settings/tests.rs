use std::fs;

use base64::Engine;
use tempfile::TempDir;
use vmtool_base::user::User;

use super::*;
use crate::{Options, Purpose, Settings};

/// Every credential in these tests contains this.
const MARK: &str = "made-up";
const SECRET: &str = "made-up-secret";
const PLACEHOLDER: &str = "the-placeholder";

/// A user with a home folder, and a workspace in it.
struct Host {
    home: TempDir,
    user: User,
}

impl Host {
    fn with(files: &[(&str, &str)], variables: &[(&str, &str)]) -> Self {
        let home = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().chain(&[("project/file", "")]) {
            let path = home.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let mut user = User::current().unwrap();
        user.home = home.path().to_owned();
        let in_home = |value: &str| value.replace('~', home.path().to_str().unwrap());
        user.env = variables.iter().map(|(name, value)| (name.to_string(), in_home(value))).collect();
        Self { home, user }
    }

    fn read(&self) -> ToolSettings {
        let options = Options::default().with_workspace(Some(self.home.path().join("project")));
        let settings = Settings::resolve(&options, self.user.clone(), Purpose::Session).unwrap();
        let found = ToolSettings::read(&settings, &Placeholders(vec![(SECRET.into(), PLACEHOLDER.into())]));
        assert!(found.files.iter().all(|file| !file.content.contains(MARK)));
        found
    }

    /// Returns the guest's file at `path` in the home folder.
    fn guest_file(&self, path: &str) -> Option<CarriedFile> {
        self.read().files.into_iter().find(|file| file.guest == self.home.path().join(path))
    }

    fn secret_for(&self, url: &str) -> Option<String> {
        self.read().credential_for(&url.parse().unwrap()).map(|credential| credential.login.secret().to_owned())
    }
}

/// Returns the guest's copy of a file, which must be the same if the file is saved as on Windows.
fn copy_of(path: &str, text: &str) -> String {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let [plain, windows] =
        [text, &windows].map(|text| Host::with(&[(path, text)], &[]).guest_file(path).unwrap().content);
    assert_eq!(plain, windows);
    plain
}

fn toml_copy_of(path: &str, text: &str) -> toml::Table {
    copy_of(path, text).parse().unwrap()
}

#[test]
fn npm_keeps_registries_and_plain_settings() {
    let text = "; made-up\nregistry = https://me:made-up@a.test/npm/ ; made-up\n@own:registry=\"https://b.test\"\n\
        save-exact\nomit[]=dev\n_auth=made-up\nkey=made-up\nproxy=http://made-up.test\nprefix=/x\n\
        //a.test/npm/:_authToken=made-up-other\n//b.test/:_authToken=made-up-secret";
    assert_eq!(
        copy_of(".npmrc", text),
        "registry=https://a.test/npm/\n@own:registry=https://b.test\nsave-exact=true\nomit[]=dev\n\
         //b.test/:_authToken=the-placeholder\n"
    );
}

#[test]
fn npm_gets_a_placeholder_inside_base64() {
    let encode = |text: &str| base64::engine::general_purpose::STANDARD.encode(text);
    let text = format!(
        "//a.test/:_auth={}\n//b.test/:_password=\"{}\"\n//b.test/:username=me\n//c.test/:_auth={}",
        encode("me:made-up-secret"),
        encode(SECRET),
        encode("me:made-up-other")
    );
    let login = encode("me:the-placeholder");
    assert_eq!(copy_of(".npmrc", &text), format!("//a.test/:_auth={login}\n//b.test/:_auth={login}\n"));
}

#[test]
fn a_variable_is_expanded_unless_that_would_reveal_it() {
    let text = "registry=https://${MIRROR}/\n@a:registry=https://a.test/${A_TOKEN}/\ninit-license=${AWS_PROFILE}\n\
        //b.test/:_authToken=${B_TOKEN}";
    let variables = [("MIRROR", "m.test"), ("A_TOKEN", "made-up-a"), ("AWS_PROFILE", "made-up"), ("B_TOKEN", SECRET)];
    let file = Host::with(&[(".npmrc", text)], &variables).guest_file(".npmrc").unwrap();
    assert_eq!(file.content, "registry=https://m.test/\n//b.test/:_authToken=the-placeholder\n");
    assert_eq!(file.left_out, ["@a:registry", "init-license"]);
}

#[test]
fn a_copy_goes_where_the_guests_tool_looks() {
    for (variable, host, guest, text) in [
        (("NPM_CONFIG_USERCONFIG", "~/own/rc"), "own/rc", "own/rc", "fund=false"),
        (("CARGO_HOME", "~/own"), "own/config", "own/config.toml", "net.retry = 1"),
        (("PIP_CONFIG_FILE", "~/own/rc"), "own/rc", "own/rc", "[global]\npre = 1"),
        (("UV_CONFIG_FILE", "~/own/rc"), "own/rc", "own/rc", ""),
        (("GOENV", "~/own/rc"), "own/rc", "own/rc", "GOPROXY=off"),
        (("XDG_CONFIG_HOME", "~/own"), "own/go/env", ".config/go/env", "GOPROXY=off"),
        (("XDG_CONFIG_HOME", "~/own"), "own/pip/pip.conf", ".config/pip/pip.conf", "[global]\npre = 1"),
    ] {
        assert!(Host::with(&[(host, text)], &[variable]).guest_file(guest).is_some(), "{variable:?}");
    }
    let files = [("own/rc", "fund=false"), (".config/vmtool/config.toml", "env.mode = 'allowlist'")];
    assert!(Host::with(&files, &[("NPM_CONFIG_USERCONFIG", "~/own/rc")]).guest_file(".npmrc").is_some());
}

#[test]
fn a_file_that_a_guest_could_have_written_is_not_read() {
    let host = Host::with(&[("project/rc", "registry=https://a.test\n//a.test/:_authToken=${T}")], &[("T", SECRET)]);
    std::os::unix::fs::symlink("project/rc", host.home.path().join(".npmrc")).unwrap();
    assert!(host.guest_file(".npmrc").is_none() && host.secret_for("https://a.test").is_none());
}

#[test]
fn a_file_that_cannot_be_parsed_is_reported() {
    let file = Host::with(&[(".cargo/config.toml", "token = made-up")], &[]).guest_file(".cargo/config.toml").unwrap();
    assert!(file.content.is_empty() && file.left_out[0].contains("cannot be parsed"));
}

#[test]
fn a_credential_is_found_by_its_exact_host_and_longest_path() {
    let npmrc = "//a.test/:_authToken=made-up-1\n//a.test/npm/:_authToken=made-up-2";
    let netrc = "machine n.test\n login me password made-up-3\ndefault login me password made-up-4";
    let host =
        Host::with(&[(".npmrc", npmrc), (".netrc", netrc)], &[("PIP_INDEX_URL", "https://me:made-up-5@p.test/s")]);
    for (url, expected) in [
        ("https://a.test/npm", Some("made-up-2")),
        ("https://a.test/npm-other", Some("made-up-1")),
        ("https://n.test/simple", Some("made-up-3")),
        ("https://p.test/s/", Some("made-up-5")),
        ("https://a.test:8443/npm", None),
        ("https://sub.a.test/npm", None),
    ] {
        assert_eq!(host.secret_for(url).as_deref(), expected, "{url}");
    }
}

#[test]
fn netrc_keeps_only_the_sessions_secrets() {
    let text = "machine a.test login me password made-up-other\nmachine b.test\nlogin me\npassword made-up-secret";
    assert_eq!(copy_of(".netrc", text), "machine b.test login me password the-placeholder\n");
}

#[test]
fn yarn_keeps_registries_in_both_formats() {
    let classic = "# made-up\nregistry \"https://me:made-up@a.test\"\n\"@b:registry\" \"https://b.test\"\nstrict-ssl false\n_auth made-up";
    assert_eq!(
        copy_of(".yarnrc", classic),
        "\"registry\" \"https://a.test\"\n\"@b:registry\" \"https://b.test\"\n\"strict-ssl\" false\n"
    );
    let modern = "npmRegistryServer: https://a.test\nnpmAuthToken: made-up-other\nhttpProxy:\nnpmScopes:\n  b:\n    \
        npmRegistryServer: 'https://b.test'\n    npmAuthToken: made-up-secret\nnpmRegistries:\n  //c.test:\n    npmAuthIdent: me:made-up-secret";
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&copy_of(".yarnrc.yml", modern)).unwrap(),
        serde_json::json!({
            "npmRegistryServer": "https://a.test",
            "npmScopes": {"b": {"npmRegistryServer": "https://b.test", "npmAuthToken": PLACEHOLDER}},
            "npmRegistries": {"//c.test": {"npmAuthIdent": "me:the-placeholder"}},
        })
    );
}

#[test]
fn bun_keeps_registries_in_both_forms() {
    let text = "[install]\nregistry = 'https://me:made-up@a.test'\n[install.scopes]\n\
        b = { url = 'https://b.test', token = '$T' }\nc = { url = 'https://c.test', username = 'me', password = 'made-up' }";
    let copy = Host::with(&[(".bunfig.toml", text)], &[("T", SECRET)]).guest_file(".bunfig.toml").unwrap().content;
    let expected = "[install]\nregistry = 'https://a.test'\n[install.scopes]\n\
        b = { url = 'https://b.test', token = 'the-placeholder' }\nc = { url = 'https://c.test' }";
    assert_eq!(copy.parse::<toml::Table>(), expected.parse());
}

#[test]
fn pip_keeps_indexes_over_several_lines() {
    let text = "[global]\nIndex_URL: https://me:made-up-secret@a.test/simple\nproxy = made-up\n  timeout = made-up\n\
        extra-index-url =\n    https://made-up@b.test\n    # made-up\n    https://c.test\n[install]\nclient-cert = made-up";
    assert_eq!(
        copy_of(".pip/pip.conf", text),
        "[global]\nindex-url = https://me:the-placeholder@a.test/simple\nextra-index-url = https://b.test\n    https://c.test\n"
    );
}

#[test]
fn uv_leaves_out_only_the_index_that_may_hold_a_token() {
    let text = "cache-dir = '/x'\n[[index]]\nname = 'a'\nurl = 'https://me:made-up@a.test'\ndefault = true\n\
        [[index]]\nname = 'b'\nurl = 'https://b.test/?made-up'";
    let expected = "[[index]]\nname = 'a'\nurl = 'https://a.test'\ndefault = true";
    assert_eq!(toml_copy_of(".config/uv/uv.toml", text), expected.parse().unwrap());
}

#[test]
fn cargo_keeps_source_replacement_and_build_flags() {
    let kept = "[source.crates-io]\nreplace-with = 'm'\n[source.m]\nregistry = 'sparse+https://m.test/'\n\
        [build]\nrustflags = ['-C', 'debuginfo=1']\n";
    let text = format!(
        "{kept}rustc-wrapper = 'w'\n[env]\nA = 'made-up'\n[registry]\ntoken = 'made-up'\n\
         [source.g]\nreplace-with = 'v'\n[source.v]\ndirectory = '/x'"
    );
    assert_eq!(toml_copy_of(".cargo/config.toml", &text), kept.parse().unwrap());
}

#[test]
fn cargo_gets_placeholders_for_the_tokens_that_are_secrets() {
    let config = "registries.a.index = 'sparse+https://a.test/'\nregistries.b.index = 'sparse+https://b.test/'";
    let credentials = "registries.a.token = 'Bearer made-up-secret'\nregistries.b.token = 'made-up-other'";
    let host = Host::with(&[(".cargo/config.toml", config), (".cargo/credentials.toml", credentials)], &[]);
    let copy = host.guest_file(".cargo/credentials.toml").unwrap().content;
    assert_eq!(copy.parse::<toml::Table>(), "registries.a.token = 'Bearer the-placeholder'".parse());
    assert_eq!(host.secret_for("https://b.test").unwrap(), "made-up-other");
}

#[test]
fn go_keeps_its_proxies() {
    let text = "GOPROXY=https://me:made-up@a.test,direct\nGOAUTH=made-up\nGOPRIVATE=*.b.test\n";
    assert_eq!(copy_of(".config/go/env", text), "GOPROXY=https://a.test,direct\nGOPRIVATE=*.b.test\n");
}

#[test]
fn maven_keeps_mirrors_and_repositories() {
    let mirror = "<mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://m.test/</url></mirror>";
    let repositories = "<repositories><repository><id>r</id><url>https://r.test</url></repository></repositories>";
    let server =
        |id, password| format!("<server><id>{id}</id><username>me</username><password>{password}</password></server>");
    let text = format!(
        "<?xml version='1.0'?>\n<settings xmlns='urn:any'><!-- made-up -->\n\
         <mirrors>{mirror}<mirror><id>n</id><url>https://n.test/?made-up</url></mirror></mirrors>\n\
         <profiles><profile><id>p</id><properties><a>made-up</a></properties>{repositories}</profile></profiles>\n\
         <servers>{}{}</servers></settings>",
        server("m", SECRET),
        server("r", "made-up-other")
    );
    assert_eq!(
        copy_of(".m2/settings.xml", &text).replace('\n', ""),
        format!(
            "<settings><mirrors>{mirror}</mirrors><profiles><profile><id>p</id>{repositories}</profile></profiles>\
             <servers>{}</servers></settings>",
            server("m", PLACEHOLDER)
        )
    );
    assert_eq!(Host::with(&[(".m2/settings.xml", &text)], &[]).secret_for("https://r.test").unwrap(), "made-up-other");
}

#[test]
fn version_managers_keep_only_versions() {
    assert_eq!(copy_of(".tool-versions", "# made-up\nnodejs  22.1.0 system # made-up"), "nodejs 22.1.0 system\n");
    let text = "[env]\nA = 'made-up'\n[tools]\nnode = ['22', '20']\n'npm:@a/b' = 'latest'\n\
        go = { version = '1', install_env = { A = 'made-up' } }\n'pipx:git+https://made-up@a.test/b' = '1'";
    let expected = "[tools]\nnode = ['22', '20']\n'npm:@a/b' = 'latest'\ngo = { version = '1' }";
    assert_eq!(toml_copy_of(".config/mise/config.toml", text), expected.parse().unwrap());
}
