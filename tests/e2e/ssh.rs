//! `--ssh-sign` and `--ssh-host`, with a real `ssh-agent` and real `sshd` servers on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, kill_and_wait, wait_until};

/// A process that ends when this is dropped.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        kill_and_wait(&mut self.0);
    }
}

/// Returns a repository whose user signs with the key `~/.ssh/signing`, and has the keys `login` and `other` too.
fn project() -> Project {
    let project = Project::default();
    project.set_git_user();
    project.host(
        "mkdir ~/.ssh; for key in signing login other; do ssh-keygen -q -t ed25519 -N '' -C private-comment -f ~/.ssh/$key; done
         echo \"a@example.test $(cat ~/.ssh/signing.pub)\" > ~/.ssh/signers
         set() { git config --global \"$@\"; }
         set gpg.format ssh; set user.signingkey '~/.ssh/signing.pub'; set gpg.ssh.allowedSignersFile ~/.ssh/signers
         set commit.gpgsign true; set tag.gpgsign true; git init -q -b main",
    );
    project
}

/// Starts the user's agent, and moves the private keys into it.
fn start_agent(project: &mut Project) -> Daemon {
    let socket = project.outside("agent.sock");
    let agent = project.command("ssh-agent").args(["-D", "-a"]).arg(&socket).stdout(Stdio::null()).spawn().unwrap();
    wait_until("the agent listens", 60, || socket.exists());
    project.env.insert("SSH_AUTH_SOCK".into(), socket.display().to_string());
    project.host("cd ~/.ssh; ssh-add -q signing login other; rm signing login other");
    Daemon(agent)
}

/// Starts a server with a host key of `key_type`, which takes the key `login`. The user knows it by the alias `name`, and
/// has it in `known_hosts`. Also returns its port.
fn start_server(project: &Project, name: &str, key_type: &str) -> (Daemon, u16) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (folder, port) = (project.outside(name).display().to_string(), address.port());
    let program = project.host(&format!(
        "mkdir {folder}; cd {folder}; ssh-keygen -q {key_type} -N '' -f host; git init -q --bare repository
         printf '%s\\n' 'ListenAddress {address}' 'HostKey {folder}/host' \"AuthorizedKeysFile $HOME/.ssh/login.pub\" \\
             'StrictModes no' 'PidFile none' 'LogLevel quiet' > config
         cd ~/.ssh; echo \"[127.0.0.1]:{port} $(cat {folder}/host.pub)\" >> known_hosts; ssh-keygen -q -H -f known_hosts &>/dev/null
         printf '%s\\n' 'Host {name}' 'HostName 127.0.0.1' 'Port {port}' \"UserKnownHostsFile $PWD/known_hosts\" >> config
         PATH=$PATH:/usr/sbin command -v sshd"
    ));
    let server = project.command(program.trim()).args(["-D", "-f", &format!("{folder}/config")]).spawn().unwrap();
    wait_until("sshd listens", 60, || TcpStream::connect(address).is_ok());
    (Daemon(server), port)
}

/// Returns the purpose and the subject of each signature in the audit logs, after checking that `key` made it.
fn signatures(project: &Project, key: &str) -> Vec<String> {
    let fingerprint = project.host(&format!("ssh-keygen -l -f ~/.ssh/{key}.pub | cut -d' ' -f2"));
    let lines = project.host("cat ~/.local/state/vmtool/*/*.jsonl");
    let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let describe = |event: Value| {
        assert_eq!(event["key"], fingerprint.trim());
        format!("{} {}", event["purpose"].as_str().unwrap(), event["subject"].as_str().unwrap())
    };
    events.filter(|event| event["event"] == "signature").map(describe).collect()
}

fn bash(session: &mut Session, command: &str) -> String {
    session.text("bash", json!({"command": command}))
}

#[test]
fn git_signs_with_the_users_key_and_nothing_else_is_signed() {
    let mut project = project();
    let _agent = start_agent(&mut project);
    project.write("other.pub", project.host("cat ~/.ssh/other.pub"));
    let mut session = project.serve(&["--ssh-sign"]);
    session.allowed("git commit -q --allow-empty -m one; git tag -m one v1; git verify-commit HEAD");
    project.host("git verify-commit HEAD; git verify-tag v1");
    assert_eq!(session.allowed("ssh-add -l | cut -d' ' -f3; test ! -e ~/.ssh"), "vmtool\n");
    session.denied(
        "ssh-agent",
        &[
            "echo text | ssh-keygen -Y sign -n file -f $(git config user.signingkey)",
            "ssh-add -T $(git config user.signingkey)",
            "ssh-add -T other.pub",
            "ssh-add -D",
            "ssh-keygen -q -t ed25519 -N '' -f /tmp/own; ssh-add /tmp/own",
        ],
    );
    assert_eq!(project.host("ssh-add -l | wc -l"), "3\n");
    let logged = signatures(&project, "signing");
    assert!(logged.len() == 2 && logged.iter().all(|one| one.starts_with("git sha512:")), "{logged:?}");
    assert!(project.run_vmtool("log").ok().contains("for git with the key SHA256:"));
}

#[test]
fn a_key_file_that_the_repository_names_signs_without_an_agent_until_it_gets_a_passphrase() {
    let project = project();
    project.host(
        "rm ~/.ssh/signing*; ssh-keygen -q -t rsa -N '' -f ~/.ssh/work; echo \"a@example.test $(cat ~/.ssh/work.pub)\" > ~/.ssh/signers
         git config user.signingkey '~/.ssh/work'",
    );
    let mut session = project.serve(&["--ssh-sign"]);
    session.allowed("git commit -q --allow-empty -m one; test $(grep -c PRIVATE ~/.ssh/work) = 0");
    project.host("git verify-commit HEAD; ssh-keygen -q -p -P '' -N made-up-phrase -f ~/.ssh/work");
    let text = bash(&mut session, "git commit --allow-empty -m two");
    assert!(text.contains("load it with `ssh-add`"), "{text}");
    drop(session);
    wait_until("no agent is left", 30, || project.leftovers().is_empty());
}

#[test]
fn a_commit_that_cannot_be_signed_succeeds_with_a_note() {
    let project = project();
    let mut session = project.serve(&[]);
    project.write("release", "git commit -q --allow-empty -m one");
    let text = bash(&mut session, "sh release");
    assert!(text.contains("the commit is unsigned") && text.contains("--ssh-sign"), "{text}");
    assert!(bash(&mut session, "git tag -m one v1").contains("the tag is unsigned"));
    session.allowed("git switch -q -c other; git log; test -z \"$SSH_AUTH_SOCK\"");
    drop(session);

    project.host("git config --global --unset gpg.format; git config commit.gpgsign true");
    let outcome = project.exec(&["--ssh-sign"], "git commit -q --allow-empty -m two");
    assert!(
        outcome.stderr.contains("the commit is unsigned") && outcome.stderr.contains("signs with GPG"),
        "{outcome:?}"
    );
    assert_eq!(project.host("git log --format=%s"), "two\none\n");
}

#[test]
fn an_ssh_remote_pushes_and_no_other_server_or_account_gets_a_login() {
    let mut project = project();
    let _agent = start_agent(&mut project);
    let (_granted, port) = start_server(&project, "granted", "-t ed25519");
    let (_other, other_port) = start_server(&project, "other", "-t ed25519");
    let user = project.host("id -un").trim().to_owned();
    let remote = project.outside("granted/repository").display().to_string();
    project.host(&format!("git commit -q --allow-empty -m one; git remote add origin {user}@granted:{remote}"));
    // The guest can connect to the other server, so that only the agent keeps it out.
    let mapping = format!("--map-host=other.test:22=127.0.0.1:{other_port}");
    let mut session = project.serve(&["--ssh-host", &format!("{user}@granted"), &mapping]);

    session.allowed("git push -q origin main");
    assert_eq!(project.host(&format!("git -C {remote} log --format=%s main")), "one\n");
    let granted_key = project.host("cut -d' ' -f1,2 ../granted/host.pub");
    assert_eq!(session.allowed("cat /etc/ssh/ssh_known_hosts"), format!("127.0.0.1 {granted_key}"));
    let unchecked = "ssh -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    session.denied(
        "ssh-agent",
        &[
            format!("{unchecked} other.test true"),
            format!("{unchecked} -o HostName=other.test -p 22 granted true"),
            format!("{unchecked} -A granted {unchecked} -F none -p {port} 127.0.0.1 true"),
            "git -c gpg.format=ssh -c gpg.ssh.defaultKeyCommand='ssh-add -L' commit -S --allow-empty -m two".to_owned(),
        ],
    );
    assert_eq!(signatures(&project, "login"), vec![format!("login {user}@127.0.0.1:{port}"); 2]);
    drop(session);

    let outcome = project.exec(&["--ssh-host=nobody@granted"], &format!("ssh -o BatchMode=yes {user}@granted true"));
    assert!(outcome.stderr.contains(&format!("refused a login as {user}")), "{outcome:?}");
}

#[test]
fn every_usual_kind_of_host_key_is_verified_and_an_identity_file_needs_no_agent() {
    let project = project();
    let kinds =
        [("rsa", "-t rsa"), ("p256", "-t ecdsa -b 256"), ("p384", "-t ecdsa -b 384"), ("p521", "-t ecdsa -b 521")];
    let _servers = kinds.map(|(name, key_type)| start_server(&project, name, key_type));
    project.host("printf '%s\\n' 'Host *' 'IdentityFile ~/.ssh/login' 'IdentitiesOnly yes' >> ~/.ssh/config");
    project.configure("[ssh]\nhosts = ['rsa', 'p256', 'p384', 'p521']");
    let script = "for host in rsa p256 p384 p521; do ssh $host echo $host & done | sort | xargs";
    assert_eq!(project.exec(&[], script).ok(), "p256 p384 p521 rsa\n");
}

#[test]
fn a_host_that_cannot_be_granted_is_refused_with_the_cure() {
    let project = project();
    let config = "UserKnownHostsFile ~/.ssh/known_hosts\nHost behind\nProxyJump a.test";
    project.write(project.outside("home/.ssh/config"), config.replace('~', &project.env["HOME"]));
    project.exec(&["--ssh-host=unknown.test"], "true").refused("connect to it once with ssh");
    project.exec(&["--ssh-host=behind"], "true").refused("--map-host behind:22=127.0.0.1:PORT");
    let status = project.run_vmtool("status --ssh-sign --ssh-host git@unknown.test").ok();
    assert!(status.contains("log in to git@unknown.test") && status.contains("has no valid key"), "{status}");
}
