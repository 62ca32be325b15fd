//! Makes random changes through the server in an overlay, and directly in a copy of its lower folder, and compares.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[allow(dead_code, reason = "this test needs only a part of it")]
mod hostile;
mod model;

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vmtool_share_fs::journal::{Journal, Owner};
use vmtool_share_fs::overlay::{Overlay, OverlayKind, OverlaySpec};
use vmtool_share_fs::{Options, Rules};

use hostile::guest::{Guest, options};
use hostile::host::{Host, snapshot};
use hostile::requests::QUICK_SIZES;
use model::{Action, Mount, actions, describe_folder, describe_view};

fn fill(root: &Path, names: [&str; 3]) {
    let [a, b, c] = names;
    for folder in [format!("{a}/{b}"), format!("{b}/{a}"), format!("{b}/{b}")] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    for file in [c.to_owned(), format!("{a}/{a}"), format!("{a}/{b}/{c}"), format!("{b}/{a}/{a}")] {
        fs::write(root.join(&file), format!("lower {file}\n")).unwrap();
    }
    std::os::unix::fs::symlink("nowhere", root.join(b).join(c)).unwrap();
}

/// A share with an overlay, and a plain folder that starts with the same files.
struct Fixture {
    host: Host,
    kind: OverlayKind,
    names: [&'static str; 3],
}

impl Fixture {
    fn new(kind: OverlayKind) -> Self {
        let host = Host::new();
        let names = if kind == OverlayKind::Held { [".claude", "b", ".envrc"] } else { ["a", "b", "c"] };
        fs::remove_dir_all(host.path("share")).unwrap();
        for root in ["share", "state/plain"] {
            fill(&host.path(root), names);
        }
        fs::create_dir(host.path("state/steps")).unwrap();
        Self { host, kind, names }
    }

    fn spec(&self) -> OverlaySpec {
        self.host.overlay(self.kind)
    }

    fn mount(&self) -> Mount {
        let guard = Some(Rules { hold: true, ..Rules::default() });
        let options = Options { watch_budget: 0, descriptor_budget: 256, guard, ..options() };
        Mount(Guest::with_overlay(&self.host, Vec::new(), Some(self.kind), options))
    }

    fn view(&self) -> String {
        describe_view(&Overlay::open(&self.host.path("share"), &self.spec()).unwrap(), Path::new(""))
    }

    /// Describes what no change may reach: the whole lower folder of a fork, and otherwise its agent files.
    fn protected(&self) -> String {
        let paths = if self.kind == OverlayKind::Held { &["share/.claude", "share/.envrc"][..] } else { &["share"] };
        paths.iter().map(|path| snapshot(&self.host.path(path))).collect()
    }

    fn act(&self, mount: &mut Mount, action: &Action) {
        let outcome = mount.apply(action, self.names);
        // Links and folders do not cross between the host and what is held, so neither side makes such a change.
        if self.kind == OverlayKind::Held && outcome == Err(libc::EXDEV) {
            return;
        }
        let expected = action.apply_directly(&self.host.path("state/plain"), self.names);
        assert_eq!(outcome.is_ok(), expected.is_ok(), "{action:?}: {outcome:?}, but {expected:?} directly");
    }
}

/// Runs each list of actions as one call, in a new server every other time.
fn compare(kind: OverlayKind, calls: &[Vec<Action>]) {
    let fixture = Fixture::new(kind);
    let protected = fixture.protected();
    let mut mount = fixture.mount();
    for (number, call) in calls.iter().enumerate() {
        if number % 2 == 1 {
            mount = fixture.mount();
        }
        mount.0.server.set_quick_size(QUICK_SIZES[number % QUICK_SIZES.len()]);
        for action in call {
            fixture.act(&mut mount, action);
        }
        mount.end_call();
        let expected = describe_folder(&fixture.host.path("state/plain"), Path::new(""));
        assert_eq!(mount.describe(Path::new("")), expected, "through the server");
        assert_eq!(fixture.view(), expected, "when the overlay is opened again");
    }
    assert_eq!(fixture.protected(), protected);
}

/// Runs the calls with a journal, and then undoes to before each call or undo that `destinations` choose.
fn undo(kind: OverlayKind, calls: &[Vec<Action>], destinations: &[usize]) {
    let fixture = Fixture::new(kind);
    let (share, steps) = (fixture.host.path("share"), fixture.host.path("state/steps"));
    let protected = fixture.protected();
    let owner = |number: usize| Owner { call: number.to_string(), label: String::new() };
    let mut mount = fixture.mount();
    mount.0.server.start_journal(&steps, u64::MAX, owner(0)).unwrap();
    let mut views = Vec::new();
    for call in calls {
        mount.0.server.switch_owner(owner(views.len()), &[]);
        mount.0.server.set_quick_size(QUICK_SIZES[views.len() % QUICK_SIZES.len()]);
        views.push(fixture.view());
        for action in call {
            fixture.act(&mut mount, action);
        }
        mount.end_call();
    }
    mount.0.server.end_step();
    for destination in destinations {
        let held_root = (kind == OverlayKind::Held).then(|| fixture.spec().journal_root());
        let journal = Journal::open(&steps, held_root.into_iter().chain([share.clone()]).collect()).unwrap();
        let journal = journal.with_overlays(vec![(share.clone(), fixture.spec())]);
        let calls = journal.calls();
        let Some(first) = calls.get(destination % calls.len().max(1)) else { return };
        let call = &first.owner().call;
        journal.changes_of(call).and_then(|_| journal.compare(call)).unwrap();
        let plan = journal.plan(first).unwrap();
        let records = |step: fs::DirEntry| fs::read_to_string(step.path().join("records")).unwrap();
        let stored = || steps.read_dir().unwrap().flatten().map(records).collect::<String>();
        assert_eq!(plan.obstacles, [], "back to before {call}, with:\n{}", stored());
        views.push(fixture.view());
        plan.apply(owner(views.len() - 1)).unwrap();
        let expected = &views[call.parse::<usize>().unwrap()];
        assert_eq!(&fixture.view(), expected, "back to before {call}");
        mount.end_call();
        assert_eq!(&mount.describe(Path::new("")), expected, "in the running server, back to before {call}");
    }
    assert_eq!(fixture.protected(), protected);
}

fn calls() -> impl Strategy<Value = Vec<Vec<Action>>> {
    prop::collection::vec(prop::collection::vec(actions(), 1..16), 1..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_fork_behaves_like_a_copy(calls in calls()) {
        compare(OverlayKind::Fork, &calls);
    }

    #[test]
    fn held_changes_look_like_real_ones(calls in calls()) {
        compare(OverlayKind::Held, &calls);
    }

    #[test]
    fn any_changes_in_a_fork_can_be_undone_and_redone(calls in calls(), destinations: [usize; 3]) {
        undo(OverlayKind::Fork, &calls, &destinations);
    }

    #[test]
    fn any_held_changes_can_be_undone_and_redone(mut calls in calls(), destinations: [usize; 3]) {
        // An undo drops a held file that equals the host's, so a redo cannot link another name to it.
        for call in &mut calls {
            call.retain(|action| !matches!(action, Action::Link(..)));
        }
        undo(OverlayKind::Held, &calls, &destinations);
    }
}

#[test]
fn a_kill_at_any_byte_of_the_log_leaves_an_overlay_that_opens() {
    let fixture = Fixture::new(OverlayKind::Fork);
    let mut mount = fixture.mount();
    for action in [Action::Rename(vec![0], vec![1, 0, 1]), Action::RemoveAll(vec![1, 0]), Action::Append(vec![2], 1)] {
        fixture.act(&mut mount, &action);
    }
    drop(mount);
    let log = fixture.spec().folder.join("log");
    let whole = fs::read(&log).unwrap();
    for length in whole.iter().position(|byte| *byte == b'\n').unwrap() + 1..whole.len() {
        fs::write(&log, &whole[..length]).unwrap();
        assert!(fixture.view().contains("lower c\\n1"), "cut at {length}");
    }
}

#[test]
fn a_rename_that_was_interrupted_is_either_made_or_not() {
    for was_made in [true, false] {
        let fixture = Fixture::new(OverlayKind::Fork);
        let before = fixture.view();
        fixture.act(&mut fixture.mount(), &Action::Rename(vec![0], vec![1, 0, 1]));
        let after = fixture.view();
        let folder = fixture.spec().folder;
        let log = fs::read_to_string(folder.join("log")).unwrap();
        fs::write(folder.join("log"), log.strip_suffix("{\"renamed\":true}\n").unwrap()).unwrap();
        if !was_made {
            fs::rename(folder.join("files/b/a/b"), folder.join("files/a")).unwrap();
        }
        assert_eq!(fixture.view(), if was_made { after } else { before });
    }
}

#[test]
fn a_newer_or_forged_log_is_refused() {
    for (log, message) in [
        ("{\"version\":2}\n", "upgrade vmtool"),
        ("{\"version\":1}\n{\"redirect\":{\"path\":\"a\",\"origin\":\"../outside\"}}\n", "line 2 is damaged"),
    ] {
        let fixture = Fixture::new(OverlayKind::Fork);
        let spec = fixture.spec();
        fs::write(spec.folder.join("log"), log).unwrap();
        let error = Overlay::open(&fixture.host.path("share"), &spec).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
}

/// Runs a shell script in the share, which it first makes a repository with one commit.
fn in_repository(fixture: &Fixture, script: &str) {
    let start = "git() { command git -c user.name=u -c user.email=u@example.test \"$@\"; }
        [ -d .git ] || { echo A=1 > .env; git init -q; git add .; git commit -qm first; }";
    let mut command = std::process::Command::new("sh");
    command.args(["-ec", &format!("{start}\n{script}")]).current_dir(fixture.host.path("share"));
    assert!(command.status().unwrap().success());
}

#[test]
fn an_index_from_before_a_commit_on_the_host_is_not_installed() {
    let fixture = Fixture::new(OverlayKind::Fork);
    in_repository(&fixture, "");
    let (index, lock) = (Path::new(".git/index"), Path::new(".git/index.lock"));
    let mut mount = fixture.mount();
    mount.0.has_only_plain_files = false;
    let rewrite = |mount: &mut Mount, meanwhile: &str| {
        let content = mount.node(index).and_then(|node| mount.read(node)).unwrap();
        mount.create(lock).and_then(|node| mount.append(node, &content)).unwrap();
        in_repository(&fixture, meanwhile);
        mount.rename(lock, index, rustix::fs::RenameFlags::empty())
    };
    assert_eq!(rewrite(&mut mount, ""), Ok(()));
    assert_eq!(rewrite(&mut mount, "echo more >> c; git commit -qam second"), Err(libc::EBUSY));
    mount.remove(lock, false).unwrap();
    assert_eq!(rewrite(&mut mount, ""), Ok(()));

    in_repository(&fixture, "echo more >> c; git commit -qam third");
    mount.end_call();
    let seen = mount.node(index).and_then(|node| mount.read(node)).unwrap();
    assert_eq!(seen, fs::read(fixture.host.path("share/.git/index")).unwrap());
    assert_eq!(fixture.spec().folder.join("snapshots").read_dir().unwrap().count(), 0);
}

#[test]
fn a_file_that_a_fork_has_deleted_does_not_show_the_secret_that_the_user_then_writes() {
    let fixture = Fixture::new(OverlayKind::Fork);
    in_repository(&fixture, "");
    let mut mount = fixture.mount();
    let open = mount.node(".env".as_ref()).unwrap();
    mount.remove(".env".as_ref(), false).unwrap();
    assert_eq!(mount.read(open).unwrap(), b"A=1\n");
    in_repository(&fixture, "echo A=secret > .env");
    assert_eq!(mount.append(open, b"!"), Err(libc::EACCES));
    assert!(mount.read(open).is_err_and(|errno| errno == libc::EACCES) || mount.read(open).unwrap() == b"A=1\n");
}

#[test]
fn a_deleted_file_that_is_still_open_can_be_written_without_touching_the_users() {
    let fixture = Fixture::new(OverlayKind::Fork);
    let before = fixture.protected();
    let mut mount = fixture.mount();
    let open = mount.node("c".as_ref()).unwrap();
    mount.remove("c".as_ref(), false).unwrap();
    mount.append(open, b"!").unwrap();
    assert_eq!(mount.read(open).unwrap(), b"lower c\n!");
    assert_eq!(fixture.protected(), before);
}

#[test]
fn two_servers_append_to_one_file_of_a_fork() {
    let fixture = Fixture::new(OverlayKind::Fork);
    let mut mounts = [fixture.mount(), fixture.mount()];
    let open = mounts.each_mut().map(|mount| mount.node("c".as_ref()).unwrap());
    for (mount, node) in mounts.iter_mut().zip(open) {
        mount.append(node, b"!").unwrap();
    }
    assert_eq!(mounts[0].read(open[0]).unwrap(), b"lower c\n!!");
}

#[test]
fn huskys_missing_folder_of_stubs_is_held() {
    let fixture = Fixture::new(OverlayKind::Held);
    in_repository(&fixture, "git config core.hooksPath .husky/_; mkdir .husky; echo true > .husky/pre-commit");
    let mut mount = fixture.mount();
    mount.apply(&Action::MakeFolder(vec![0, 1]), [".husky", "_", ""]).unwrap();
    mount.create(".husky/_/h".as_ref()).unwrap();
    assert!(mount.0.server.end_call().iter().any(|denial| denial.held && denial.path.ends_with("_/h")));
    assert!(!fixture.host.path("share/.husky/_").exists());
}
