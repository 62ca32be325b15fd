//! Tests of reading the config file, from its bytes to a [`Config`] or an error message.

use std::os::unix::fs::symlink;

use super::*;

fn load(text: &str) -> Result<Config, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.toml");
    fs::write(&file, text).unwrap();
    Config::load(&file, Path::new("/home/ada"))
}

#[test]
fn every_key_is_read_despite_bom_and_crlf() {
    let text = r#"version = 1
        workspace = "~/app"
        force-workspace = true
        backend = "qemu"
        cpus = 4
        memory = "1.5g"
        disk = 1_024
        timeout = 0.5
        read-only = true
        strict-sync = false
        mounts = ["~/data:/data:rw"]
        root = false
        workdir = "host"
        caches = false
        snapshot = false
        sudo = false
        toolchains = ["/data/sdk", "~"]
        image = "~/image.tar"
        remote = "ssh 'a b'"
        guest-dirs = ["./web/.next/"]
        docker = true
        docker-images = ["reg.test/db:1"]
        [ssh]
        sign = true
        hosts = ["git@a.test"]
        [guard]
        deny-write = ["/deploy"]
        allow-read = [".env.test"]
        hold = false
        [policy]
        allow-tools = ["read"]
        deny-commands = ['git\s+push']
        [env]
        mode = "allowlist"
        allow = ["CI"]
        deny = ["ACME_*"]
        [env.set]
        RUST_LOG = "debug"
    "#;
    let expected = Config {
        image: Some(ImageName::Local("/home/ada/image.tar".into())),
        guest_dirs: vec!["web/.next".into()],
        keep: None,
        docker: Some(true),
        docker_images: vec!["reg.test/db:1".parse().unwrap()],
        ssh: SshConfig { sign: Some(true), hosts: vec!["git@a.test".parse().unwrap()] },
        remote: Some("ssh 'a b'".parse().unwrap()),
        remote_workspace: None,
        namespace: None,
        kubernetes: KubernetesConfig::default(),
        projects: Vec::new(),
        undo: UndoConfig::default(),
        network: NetworkConfig::default(),
        read_only: Some(true),
        strict_sync: Some(false),
        mounts: vec![Mount { host: "/home/ada/data".into(), guest: Some("/data".into()), writable: true }],
        workspace: Some("/home/ada/app".into()),
        force_workspace: Some(true),
        backend: Some(Backend::Qemu),
        cpus: Some(4),
        memory: Some(Size::from_mib(1536)),
        disk: Some(Size::from_mib(1024)),
        timeout: Some(0.5),
        root: Some(false),
        workdir: Some(Workdir::Host),
        caches: Some(false),
        snapshot: Some(false),
        sudo: Some(false),
        toolchains: vec!["/data/sdk".into(), "/home/ada".into()],
        guard: GuardConfig {
            deny_write: vec!["/deploy".into()],
            allow_read: vec![".env.test".into()],
            hold: Some(false),
            ..Default::default()
        },
        policy: PolicyConfig {
            allow_tools: Some(vec!["read".into()]),
            deny_commands: vec![r"git\s+push".into()],
            deny_paths: vec![],
        },
        env: EnvConfig {
            mode: EnvMode::Allowlist,
            allow: vec!["CI".into()],
            deny: vec!["ACME_*".into()],
            set: [("RUST_LOG".into(), "debug".into())].into(),
        },
    };
    assert_eq!(load(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), expected);
}

#[test]
fn a_missing_file_gives_the_default() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Config::load(&folder.path().join("vmtool/config.toml"), folder.path()).unwrap(), Config::default());
}

#[test]
fn a_broken_symlink_does_not_count_as_a_missing_file() {
    let folder = tempfile::tempdir().unwrap();
    symlink("gone", folder.path().join("link")).unwrap();
    for name in ["link", "link/config.toml"] {
        let result = Config::load(&folder.path().join(name), folder.path());
        assert!(matches!(result, Err(ConfigError::DanglingLink { .. })), "{name}");
    }
}

#[test]
fn a_folder_in_place_of_the_file_is_unreadable() {
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(Config::load(folder.path(), folder.path()), Err(ConfigError::Unreadable { .. })));
}

#[test]
fn an_error_names_the_file_the_line_and_the_fix() {
    for (text, line, fix) in [
        ("root = true\nmemroy = 1\ncpus = 0", 2, "memory, disk"),
        ("\n[netwerk]\nx = 1", 2, "valid keys"),
        ("\nnetwerk.x = 1", 2, "valid keys"),
        ("[env]\r\n\r\ncpus = 2", 3, "mode, allow, deny, set"),
        ("\nmemory = 2G", 2, "in quotes"),
        ("root = true\nroot = false", 2, "duplicate"),
        ("cpus = 65", 1, "from 1 to 64"),
        ("memory = 2", 1, "at least 128M"),
        ("disk = '63M'", 1, "at least 64M"),
        ("timeout = nan", 1, "at most 2147483"),
        ("timeout = true", 1, "a number"),
        ("root = 'yes'", 1, "true or false"),
        ("backend = 'xen'", 1, r#""auto", "kvm", "qemu""#),
        ("workspace = '~ada/app'", 1, "start with / or ~/"),
        ("toolchains = [\n'/a',\n'b']", 3, "start with / or ~/"),
        ("env.deny = 'A'", 1, "a list"),
        ("future = 1\nversion = 2", 2, "upgrade vmtool"),
        ("version = 0", 1, "must be 1"),
    ] {
        let message = load(text).unwrap_err().to_string();
        assert!(message.contains(&format!("config.toml, line {line}: ")), "{text:?}: {message}");
        assert!(message.contains(fix), "{text:?}: {message}");
    }
}

#[test]
fn a_variables_value_is_never_quoted() {
    for text in [
        "[env.set]\nA = 424242",
        "[env.set]\nA = x424242",
        "[env.set]\nA = 424242x",
        "[env.set]\nA = \"424242",
        "[env.set]\nA = \"\\q424242\"",
        "[env.set]\nA = \"424242\\u0000\"",
        "[env.set]\nA = ['424242']",
        "[env.set]\nA = '424242'\nA = '424242'",
        "[env.set]\n'A=424242' = ''",
        "[env]\nset = 'A=424242'",
        "[env]\nallow = ['A=424242']",
        "[env]\nA = '424242'",
    ] {
        let error = load(text).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("424242"), "{error}");
    }
}

#[test]
fn values_at_their_limits_are_accepted() {
    assert_eq!((parse_cpus("1"), parse_cpus("64")), (Ok(1), Ok(64)));
    assert_eq!((parse_memory("128"), parse_disk("64M")), (Ok(MIN_MEMORY), Ok(MIN_DISK)));
    assert_eq!(parse_timeout("2147483"), Ok(MAX_TIMEOUT_SECONDS));
}

#[test]
fn memory_is_rounded_down_to_whole_mib() {
    assert_eq!(parse_memory("1.3G"), Ok(Size::from_mib(1331)));
}

#[test]
fn unusable_timeouts_are_refused() {
    for text in ["0", "-1", "2147483.5", "inf", "5s", ""] {
        assert!(parse_timeout(text).is_err(), "{text}");
    }
}

#[test]
fn a_key_gives_the_same_message_as_its_flag() {
    assert!(load("cpus = 0").unwrap_err().to_string().ends_with(&parse_cpus("0").unwrap_err()));
}
