//! Pulls from Debian's `docker-registry` on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use vmtool_tests::{Project, kill_and_wait, run, setting, wait_until};

use super::{cached_files, image, image_id, list_images, project};

const LOGIN: &str = "ada:made-up-password";
const LOGIN_IN_BCRYPT: &str = "ada:$2y$05$qVWXBp4EHj8o4X2QB9IgF.CFKiQfd60Iarg0t1VlS2XPZDerjyO9S";

/// A registry, or a proxy in front of one. It ends when this is dropped.
pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    /// Starts a registry. `settings` is YAML that is appended to its config, whose last table is `http`.
    pub fn registry(project: &Project, settings: &str) -> Self {
        let config = project.outside("registry.yml");
        let log = project.outside("registry.log");
        let storage = format!("storage: {{filesystem: {{rootdirectory: {:?}}}}}", project.outside("home/stored"));
        project.write(&config, format!("version: 0.1\n{storage}\nhttp:\n  addr: 127.0.0.1:0\n{settings}"));
        let mut command = project.command("docker-registry");
        command.arg("serve").arg(config).current_dir(project.outside("home")).stdout(Stdio::null());
        let child = command.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut server = Self { child, address: String::new() };
        let address = || Some(project.read(&log).split_once("listening on ")?.1.split_once(['"', ','])?.0.to_owned());
        wait_until("the registry listens", 120, || address().is_some());
        server.address = address().unwrap();
        server
    }

    /// Starts `tests/images/front.mjs`, a proxy that asks for a login, logs downloads and can stall them.
    fn proxy(project: &Project, registry: &Self) -> Self {
        let mut command = project.command("node");
        command.args([&(setting("VMTOOL_TEST_SOURCE") + "/tests/images/front.mjs"), &registry.address, LOGIN]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { child, address: format!("127.0.0.1:{port}") }
    }

    /// Copies a tag of the layout to `app:TAG`, and returns that reference.
    pub fn push(&self, project: &Project, from: &str, tag: &str, options: &str) -> String {
        let name = format!("{}/app:{tag}", self.address);
        project.host(&format!(
            "skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds {LOGIN} {options} oci:$HOME/layout:{from} docker://{name}"
        ));
        name
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_and_wait(&mut self.child);
    }
}

/// Stores a login for the server, as `docker login` would.
fn log_in(project: &Project, server: &Server, login: &str) {
    project.host(&format!(
        r#"mkdir -p ~/.docker; echo '{{"auths": {{"{}": {{"auth": "'$(printf {login} | base64)'"}}}}}}' > ~/.docker/config.json"#,
        server.address
    ));
}

#[test]
fn an_index_gives_the_image_for_this_platform() {
    let project = project();
    let registry = Server::registry(&project, "");
    for (format, tag) in [("oci", "o"), ("v2s2", "d")] {
        let describe = |from: &str, architecture: &str| {
            let name = registry.push(&project, from, &format!("{tag}-{from}"), &format!("--format {format}"));
            let raw = format!("skopeo inspect --raw --tls-verify=false docker://{name}");
            let media_type = if format == "oci" { "oci.image.manifest.v1" } else { "docker.distribution.manifest.v2" };
            serde_json::json!({
                "mediaType": format!("application/vnd.{media_type}+json"), "size": project.host(&raw).len(),
                "digest": format!("sha256:{}", &project.host(&format!("{raw} | sha256sum"))[..64]),
                "platform": {"os": "linux", "architecture": architecture},
            })
        };
        let kind = if format == "oci" { "oci.image.index.v1" } else { "docker.distribution.manifest.list.v2" };
        let kind = format!("application/vnd.{kind}+json");
        let manifests = [describe("arm", "arm64"), describe("busybox", "amd64")];
        let index = serde_json::json!({"schemaVersion": 2, "mediaType": kind, "manifests": manifests});
        let address = &registry.address;
        project.host(&format!(
            "curl -fsS -X PUT -H 'Content-Type: {kind}' -d '{index}' http://{address}/v2/app/manifests/{tag}"
        ));
        image(&project, &["pull", &format!("{address}/app:{tag}")]).ok();
        image(&project, &["pull", &format!("{address}/app@{}", manifests[1]["digest"].as_str().unwrap())]).ok();
        image(&project, &["pull", &format!("{address}/app:{tag}-arm")]).refused("it is for linux/arm64");
    }
    image(&project, &["pull", &format!("{}/app:absent", registry.address)]).refused("has no such image");
}

#[test]
fn a_pull_replaces_a_tag_that_has_moved_and_a_cached_image_needs_no_registry() {
    let project = project();
    let registry = Server::registry(&project, "");
    let moving = registry.push(&project, "musl", "moving", "");
    image(&project, &["pull", &moving]).ok();
    registry.push(&project, "layered", "moving", "--dest-compress-format zstd");
    image(&project, &["pull", &moving]).ok();
    assert!(list_images(&project).iter().all(|entry| entry["id"] != image_id(&project, "musl")));

    drop(registry);
    image(&project, &["pull", &moving]).refused("cannot reach");
    let outcome = run(&mut project.vmtool(&["exec", "--image", &moving, "--", "greet"]));
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("greetings\n", ""));
}

#[test]
fn tls_is_verified_and_dockers_logins_are_used_and_never_shown() {
    let mut project = project();
    project.write(project.outside("home/users"), LOGIN_IN_BCRYPT);
    project.host(
        "cd; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=registry \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert",
    );
    let registry = Server::registry(
        &project,
        "  tls: {certificate: cert, key: key}\nauth: {htpasswd: {realm: test, path: users}}",
    );
    let name = registry.push(&project, "musl", "private", "");
    image(&project, &["pull", &name]).refused("SSL_CERT_FILE");
    project.env.insert("SSL_CERT_FILE".into(), super::in_home(&project, "cert"));
    image(&project, &["pull", &name]).refused("wants a login");
    log_in(&project, &registry, "ada:mistaken");
    let refused = image(&project, &["pull", &name]);
    assert!(!refused.stderr.contains("mistaken"));
    refused.refused("refused your login");
    log_in(&project, &registry, LOGIN);
    image(&project, &["pull", &name]).ok();

    project.env.insert("DOCKER_CONFIG".into(), super::in_home(&project, "other"));
    project.env.insert("PATH".into(), format!("{}:{}", super::in_home(&project, "bin"), setting("PATH")));
    project.write(project.outside("home/other/config.json"), "\u{feff}{\"credsStore\": \"safe\"}\r\n");
    image(&project, &["pull", &name]).refused("docker-credential-safe, which is not on PATH");
    let answer = r#"echo '{"Username": "ada", "Secret": "made-up-password"}'"#;
    let helper = format!("#!/bin/sh\ntest \"$1 $(cat)\" = 'get {}' && {answer}", registry.address);
    project.write(project.outside("home/bin/docker-credential-safe"), helper);
    project.host("chmod +x ~/bin/*");
    image(&project, &["pull", &name]).ok();
}

#[test]
fn podmans_logins_are_used_from_each_of_their_places() {
    let mut project = project();
    let registry = Server::registry(&project, "");
    registry.push(&project, "musl", "private", "");
    let proxy = Server::proxy(&project, &registry);
    let name = format!("{}/app:private", proxy.address);
    project.env.insert("REGISTRY_AUTH_FILE".into(), super::in_home(&project, "named.json"));
    for file in ["$REGISTRY_AUTH_FILE", "$XDG_RUNTIME_DIR/containers/auth.json", "~/.config/containers/auth.json"] {
        image(&project, &["pull", &name]).refused("wants a login");
        let (user, password) = LOGIN.split_once(':').unwrap();
        project.host(&format!(
            "skopeo login --tls-verify=false --authfile {file} -u {user} -p {password} {}",
            proxy.address
        ));
        image(&project, &["pull", &name]).ok();
        project.host(&format!("rm {file}"));
    }
}

#[test]
fn a_rate_limit_is_retried_and_then_named() {
    let project = project();
    let registry = Server::registry(&project, "");
    registry.push(&project, "musl", "limited", "");
    let proxy = Server::proxy(&project, &registry);
    log_in(&project, &proxy, LOGIN);
    let pull_after = |refusals: &str| {
        project.write("refusals", refusals);
        let outcome = image(&project, &["pull", &format!("{}/app:limited", proxy.address)]);
        assert_eq!(project.read("refusals"), "", "{outcome:?}");
        outcome
    };
    pull_after(&"429 0 /token\n".repeat(4)).refused("too many requests (status 429, its rate limit); try again later");
    pull_after("429 3600 /v2/app/manifests\n").refused("try again in 1h");
    // The 401 stands for a token that has expired.
    pull_after("429 0 /v2/\n429 0 /token\n429 0 /v2/app/manifests\n429 0 /v2/app/blobs\n401 0 /v2/app/blobs\n").ok();
}

#[test]
fn a_changed_layer_is_refused() {
    let project = project();
    let registry = Server::registry(&project, "");
    let name = registry.push(&project, "busybox", "changed", "");
    // This changes the time in gzip's header, which only the digest covers.
    project.host("printf x | dd of=$(find ~/stored -name data -size +100k) bs=1 seek=5 conv=notrunc status=none");
    image(&project, &["pull", &name]).refused("digest");
    assert_eq!(cached_files(&project), "\n");
}

#[test]
fn pulls_at_once_download_once_and_one_that_is_killed_harms_no_other() {
    let project = project();
    let registry = Server::registry(&project, "");
    registry.push(&project, "busybox", "slow", "");
    let proxy = Server::proxy(&project, &registry);
    log_in(&project, &proxy, LOGIN);
    project.host("touch stall downloads");
    let pull = |log: &str| {
        let mut command = project.vmtool(&["image", "pull", &format!("{}/app:slow", proxy.address)]);
        command
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(project.workspace.join(log)).unwrap())
            .spawn()
            .unwrap()
    };
    let config = image_id(&project, "busybox");
    let layer_downloads = || project.read("downloads").lines().filter(|line| !line.contains(&config)).count();

    let mut killed = pull("killed");
    wait_until("the layer is on its way", 120, || layer_downloads() == 1);
    kill_and_wait(&mut killed);
    assert_eq!((list_images(&project).len(), &*cached_files(&project)), (0, "partial\n"));
    run(&mut project.vmtool(&["gc"])).ok();
    assert_eq!(cached_files(&project), "\n");

    let mut first = pull("first");
    wait_until("the layer is on its way again", 120, || layer_downloads() == 2);
    let others = ["second", "third"].map(pull);
    wait_until("the others wait", 120, || {
        ["second", "third"].iter().all(|log| project.read(log).contains("waiting for another"))
    });
    kill_and_wait(&mut first);
    project.host("rm stall");
    assert!(others.into_iter().all(|mut other| other.wait().unwrap().success()));
    assert_eq!((layer_downloads(), &*cached_files(&project)), (3, "erofs json\n"));
    assert!(!project.read("downloads").contains("granted"), "the token followed a redirect");
}
