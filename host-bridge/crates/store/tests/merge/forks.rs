//! Merges of a fork while the user keeps working.

use std::cell::OnceCell;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vmtool_share_fs::journal::Limits;
use vmtool_store::held;
use vmtool_store::merge::{self, Destination, MergeError, MergeRequest};

use crate::project::{Project, outcomes, sh, tree};

const GIT: &str = "git -c user.name=A -c user.email=a@example.test";

/// Returns a project whose files are committed.
fn repository(setup: &str) -> Project {
    let project = Project::new(&format!("{setup}; git init -q; git add .; {GIT} commit -qm first"));
    // File times come from a clock that can lag a few milliseconds behind the fork's time of creation.
    std::thread::sleep(Duration::from_millis(20));
    project
}

#[test]
fn edits_in_different_places_are_combined_and_modes_merge_apart() {
    let project = Project::new("seq 5 >f; seq 5 >g");
    project.in_fork(|guest| {
        guest.write("f", "one\n2\n3\n4\n5\n");
        guest.chmod("g", 0o755);
    });
    project.host("echo 6 >>f; chmod 600 f; echo 6 >>g");
    assert_eq!(outcomes(&project.merge(&[]).review), ["combined changed f", "applied changed g"]);
    assert_eq!(project.host("stat -c %a f g; cat f g | xargs"), "600\n755\none 2 3 4 5 6 1 2 3 4 5 6\n");
}

#[test]
fn a_conflict_changes_nothing_until_the_sides_agree() {
    let project = Project::new("echo base >f");
    project.in_fork(|guest| {
        guest.write("f", "fork\n");
        guest.write("new", "");
    });
    project.host("echo user >f");
    let before = tree(&project.workspace);
    let report = project.merge(&[]);
    assert_eq!(
        (report.done, outcomes(&report.review)),
        (false, vec!["conflict changed f".into(), "applied created new".into()])
    );
    assert_eq!(tree(&project.workspace), before);

    project.host("echo fork >f");
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created new"]);
    project.in_fork(|guest| guest.write("f", "later\n"));
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied changed f"]);
}

#[test]
fn a_second_merge_does_not_bring_back_what_the_user_has_reverted() {
    let project = Project::new("seq 5 >f");
    project.in_fork(|guest| {
        guest.write("f", "one\n2\n3\n4\n5\n");
        guest.write("new/file", "");
    });
    project.merge(&[]);
    project.host("seq 5 >f; rm -r new");
    project.in_fork(|guest| guest.write("f", "one\n2\n3\n4\nfive\n"));
    project.merge(&[]);
    assert_eq!(project.host("ls; xargs <f"), "f\n1 2 3 4 five\n");
}

#[test]
fn a_deleted_folder_keeps_the_files_that_the_user_has_added() {
    let project = Project::new("mkdir -p d/e; touch d/e/old");
    project.in_fork(|guest| guest.remove(&["d/e/old", "d/e", "d"]));
    project.host("touch d/e/mine");
    assert_eq!(outcomes(&project.merge(&[]).review), ["kept deleted d/e/", "applied deleted d/e/old"]);
    assert_eq!(project.host("find d -type f"), "d/e/mine\n");
}

#[test]
fn a_moved_folder_is_renamed_and_carries_the_users_edits() {
    let project = Project::new("mkdir a; seq 5 >a/f; touch a/g");
    let inode = project.workspace.join("a").metadata().unwrap().ino();
    project.in_fork(|guest| {
        guest.rename("a", "b");
        guest.write("b/f", "one\n2\n3\n4\n5\n");
    });
    project.host("echo 6 >>a/f; echo g >a/g; echo mine >a/h");
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied renamed a/ -> b/", "combined changed b/f"]);
    assert_eq!(project.host("ls; cat b/* | xargs"), "b\none 2 3 4 5 6 g mine\n");
    assert_eq!(project.workspace.join("b").metadata().unwrap().ino(), inode);
}

#[test]
fn a_move_onto_the_users_new_folder_is_a_conflict() {
    let project = Project::new("mkdir a; touch a/f");
    project.in_fork(|guest| guest.rename("a", "b"));
    project.host("mkdir b; touch b/mine");
    assert_eq!(outcomes(&project.merge(&[]).review), ["conflict renamed a/ -> b/"]);
}

#[test]
fn a_move_that_the_user_has_made_too_is_no_conflict() {
    let project = Project::new("mkdir a; touch a/f");
    project.in_fork(|guest| {
        guest.rename("a", "b");
        guest.write("b/f", "fork\n");
    });
    project.host("mv a b");
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied changed b/f"]);
    assert_eq!(outcomes(&project.review()), [""; 0]);
}

#[test]
fn a_move_that_the_guard_refuses_is_left_out_with_what_depends_on_it() {
    let project = Project::new("mkdir a; touch a/f");
    project.in_fork(|guest| {
        guest.rename("a", "b");
        guest.write("b/new", "");
        guest.write("other", "");
    });
    project.host("echo KEY=1 >a/.env");
    let report = project.merge(&[]);
    assert_eq!(
        outcomes(&report.review),
        ["refused renamed a/ -> b/", "refused created b/new", "applied created other"]
    );
    assert_eq!(project.host("ls -A"), "a\nother\n");
}

#[test]
fn an_ignored_folder_that_both_sides_have_built_is_left_out_whole() {
    let project = repository("echo target >.gitignore");
    project.in_fork(|guest| {
        for path in ["target/app", "target/deps/only-in-fork", "main.rs"] {
            guest.write(path, "fork\0");
        }
    });
    project.host("mkdir target; echo user >target/app");
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created main.rs", "ignored changed target/"]);
    assert_eq!(project.host("ls target; cat target/app"), "app\nuser\n");
}

#[test]
fn a_secret_on_the_host_is_neither_shown_nor_changed() {
    let project = Project::new("echo KEY=hunter2 >.env");
    project.in_fork(|guest| {
        guest.write(".env", "KEY=hunter2\nMORE=1\n");
        guest.write("other", "");
    });
    let diff = merge::diff(&project.fork, &project.destination(), &[]).unwrap();
    assert!(!serde_json::to_string(&diff).unwrap().contains("hunter2"), "{}", diff.text);
    assert_eq!(outcomes(&project.merge(&[]).review), ["refused changed .env", "applied created other"]);
    assert_eq!(project.host("cat .env"), "KEY=hunter2\n");
}

#[test]
fn guarded_files_are_held_or_refused_while_the_rest_arrives() {
    let mut project = Project::new("echo old >.envrc");
    project.rules.deny_write = vec!["locked".to_owned()];
    project.in_fork(|guest| {
        for path in [".envrc", ".claude/settings.json", "locked", "other"] {
            guest.write(path, "new\n");
        }
    });
    let expected = [
        "held created .claude/settings.json",
        "held changed .envrc",
        "refused created locked",
        "applied created other",
    ];
    assert_eq!(outcomes(&project.review()), expected);
    let report = project.merge(&[]);
    assert_eq!(outcomes(&report.review), expected);
    assert_eq!(project.host("ls -A; cat .envrc"), ".envrc\nother\nold\n");
    let held = || outcomes(&held::list(&project.destination()).unwrap());
    assert_eq!(held(), ["applied created .claude/settings.json", "applied changed .envrc"]);

    project.undo(&report.call.unwrap());
    assert_eq!(held(), [""; 0]);
    assert_eq!(outcomes(&project.review()), expected);
}

#[test]
fn a_new_folder_of_hooks_is_held() {
    let project = Project::new("git init -q; git config core.hooksPath .husky/_");
    project.in_fork(|guest| guest.write(".husky/_/h", ""));
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created .husky/", "held created .husky/_/h"]);
    assert_eq!(project.host("ls -A .husky"), "");
}

#[test]
fn nothing_arrives_that_was_not_shown() {
    let project = Project::new(":");
    project.in_fork(|guest| guest.write("f", "shown"));
    let request = MergeRequest { digest: Some(project.review().digest), ..MergeRequest::default() };
    project.in_fork(|guest| guest.write("f", "other"));
    assert!(matches!(merge::merge(&project.fork, &project.destination(), &request), Err(MergeError::Changed)));
    assert_eq!(project.host("ls"), "");
}

#[test]
fn an_old_version_does_not_replace_the_users_later_edit() {
    let project = repository("seq 5 >reset; seq 5 >stale; seq 5 >fresh; seq 5 >gone; seq 5 >touched");
    project.host(&format!("for f in reset stale fresh; do echo user >>$f; done; echo mine >new; touch touched; git rm -q gone; {GIT} commit -qm second"));
    project.in_fork(|guest| {
        guest.write("reset", "1\n2\n3\n4\n5\n");
        guest.write("stale", "one\n2\n3\n4\n5\n");
        guest.write("fresh", "1\n2\n3\n4\n5\nuser\nfork\n");
        guest.write("gone", "1\n2\n3\n4\n5\n");
        guest.remove(&["new", "touched"]);
    });
    let expected = [
        "applied changed fresh",
        "kept created gone",
        "kept deleted new",
        "kept changed reset",
        "combined changed stale",
        "applied deleted touched",
    ];
    assert_eq!(outcomes(&project.merge(&[]).review), expected);
    assert_eq!(
        project.host("ls | xargs; cat reset stale | xargs"),
        "fresh new reset stale\n1 2 3 4 5 user one 2 3 4 5 user\n"
    );
    assert_eq!(outcomes(&project.review()), [""; 0]);
}

#[test]
fn a_reset_does_not_take_back_the_users_chmod() {
    let project = repository("touch run");
    project.host("chmod 755 run");
    project.in_fork(|guest| guest.chmod("run", 0o644));
    assert_eq!(outcomes(&project.merge(&[]).review), ["kept changed run"]);
    assert_eq!(project.host("stat -c %a run"), "755\n");
}

#[test]
fn a_reset_after_a_merge_leaves_the_users_edit() {
    let project = repository("seq 5 >f");
    project.host("echo user >>f");
    project.in_fork(|guest| guest.write("f", "one\n2\n3\n4\n5\nuser\n"));
    project.merge(&[]);
    project.in_fork(|guest| guest.write("f", "1\n2\n3\n4\n5\n"));
    project.merge(&[]);
    assert_eq!(project.host("xargs <f"), "1 2 3 4 5 user\n");
}

#[test]
fn files_arrive_in_the_order_in_which_they_were_written() {
    let project = Project::new(":");
    for name in ["z", "m", "a"] {
        project.in_fork(|guest| guest.write(name, ""));
        std::thread::sleep(Duration::from_millis(20));
    }
    project.host("touch ../start");
    project.merge(&[]);
    let times =
        ["../start", "z", "m", "a"].map(|name| project.workspace.join(name).metadata().unwrap().modified().unwrap());
    assert!(times.is_sorted(), "{times:?}");
}

#[test]
fn a_large_file_is_merged_twice_and_conflicts_like_any_other() {
    let project = Project::new("truncate -s 9M big");
    for _ in 0..2 {
        project.in_fork(|guest| guest.0.append("big".as_ref(), &b"x"[..]).unwrap());
        assert_eq!(outcomes(&project.merge(&[]).review), ["applied changed big"]);
    }
    project.in_fork(|guest| guest.0.append("big".as_ref(), &b"x"[..]).unwrap());
    project.host("printf y | dd of=big conv=notrunc 2>&1");
    assert_eq!(outcomes(&project.review()), ["conflict changed big"]);
}

#[test]
fn odd_names_and_a_fifo_arrive_and_can_be_named_as_they_are_shown() {
    let project = Project::new(":");
    let odd = Path::new(std::ffi::OsStr::from_bytes(b"a\xff\n%41"));
    project.in_fork(|guest| {
        guest.0.make_file(odd, 0o644, &b"x"[..]).unwrap();
        guest.0.make_special_file("pipe".as_ref(), 0o010_600).unwrap();
    });
    assert_eq!(outcomes(&project.merge(&[r"a\xff\n%41"]).review), [r"applied created a\xff\n%41"]);
    fs::remove_file(project.workspace.join(odd)).unwrap();
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created pipe"]);
    assert_eq!(project.host("stat -c %A *"), "prw-------\n");
}

#[test]
fn a_path_without_a_change_is_an_error() {
    let project = Project::new("touch f");
    let error = merge::diff(&project.fork, &project.destination(), &["typo".into()]).unwrap_err();
    assert_eq!(error.to_string(), "there is no change at typo");
}

#[test]
fn the_diff_is_a_patch_that_git_applies() {
    let project = Project::new("seq 9 >f; printf old >gone; touch run");
    project.in_fork(|guest| {
        guest.write("f", "1\n2\n3\n4\nfive\n6\n7\n8\n9");
        guest.write("d/new", "new\n");
        guest.chmod("run", 0o755);
        guest.remove(&["gone"]);
    });
    fs::write(project.root.path().join("patch"), merge::diff(&project.fork, &project.destination(), &[]).unwrap().text)
        .unwrap();
    sh(project.root.path(), "cp -a project copy; cd copy; git apply ../patch");
    project.merge(&[]);
    assert_eq!(tree(&project.workspace), tree(&project.root.path().join("copy")));
}

#[test]
fn a_merge_that_was_killed_among_its_renames_can_be_run_again() {
    let project = Project::new("mkdir a b; echo a >a/f; echo b >b/f");
    project.in_fork(|guest| {
        for (from, to) in [("a", "t"), ("b", "a"), ("t", "b")] {
            guest.rename(from, to);
        }
    });
    project.merge(&[]);
    // This is the state after three of the four renames.
    let record = project.fork.merges_folder().join("1.jsonl");
    let lines = fs::read_to_string(&record).unwrap();
    let moving = lines.lines().find(|line| line.starts_with(r#"{"moving""#)).unwrap();
    fs::write(&record, &lines[..lines.find(moving).unwrap() + moving.len() + 5]).unwrap();
    let last = &serde_json::from_str::<serde_json::Value>(moving).unwrap()["moving"][3];
    project.host(&format!("mv {} {}", last["to"], last["from"]));

    assert_eq!(project.merge(&[]).review.exceptions(9), [""; 0]);
    assert_eq!(project.host("ls -A; cat a/f b/f"), "a\nb\nb\na\n");
}

#[test]
fn a_repository_that_a_merge_has_begun_is_finished_by_the_next() {
    let project = Project::new(":");
    project.in_fork(|guest| {
        guest.write("sub/.git/HEAD", "ref: refs/heads/main\n");
        guest.write("sub/.git/info/exclude", "");
    });
    project.merge(&["sub/.git/info"]);
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created sub/.git/HEAD"]);
}

#[test]
fn a_file_that_the_user_changes_after_the_plan_is_not_overwritten() {
    thread_local!(static WORKSPACE: OnceCell<PathBuf> = const { OnceCell::new() });
    let project = Project::new("touch changed deleted");
    project.in_fork(|guest| {
        for path in ["changed", "new", "other"] {
            guest.write(path, "fork\n");
        }
        guest.remove(&["deleted"]);
    });
    WORKSPACE.with(|workspace| workspace.set(project.workspace.clone()).unwrap());
    // A merge gets its id between planning and writing.
    let new_session_id =
        || WORKSPACE.with(|workspace| sh(workspace.get().unwrap(), "echo user | tee changed deleted >new; printf 1"));
    let destination = Destination { new_session_id, ..project.destination() };
    let report = merge::merge(&project.fork, &destination, &MergeRequest::default()).unwrap();
    let expected =
        ["refused changed changed", "refused deleted deleted", "refused created new", "applied created other"];
    assert_eq!(outcomes(&report.review), expected);
    assert_eq!(project.host("ls -A | xargs; cat * | xargs"), "changed deleted new other\nuser user user fork\n");
}

#[test]
fn an_undone_merge_stays_undone_when_the_journal_is_trimmed() {
    let project = Project::new(":");
    project.in_fork(|guest| guest.write("f", ""));
    project.undo(&project.merge(&[]).call.unwrap());
    project.journal().trim(Limits { max_bytes: 0, max_age: Duration::ZERO }).unwrap();
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created f"]);
}

#[test]
fn a_change_that_another_merge_had_brought_is_merged_after_that_is_undone() {
    let mut project = Project::new(":");
    project.in_fork(|guest| guest.write("f", "same"));
    let store = vmtool_store::fork::ForkStore::of(project.settings.user(), &project.workspace);
    let copy = store.create(&"copy".parse().unwrap(), Some(&project.fork)).unwrap();
    let call = project.merge(&[]).call.unwrap();
    project.fork = copy;
    assert_eq!(project.merge(&[]).call, None);
    project.undo(&call);
    assert_eq!(outcomes(&project.merge(&[]).review), ["applied created f"]);
}

/// The fixture is the record of a merge that wrote `old/a%b`, deleted `gone`, and moved `old` to `new`.
#[test]
fn records_of_version_1_are_read() {
    let project = Project::new("mkdir new; printf 'base\n' >new/a%b; touch gone");
    project.in_fork(|guest| {
        guest.write("new/a%b", "fork\n2\n3\n4\n");
        guest.remove(&["gone"]);
    });
    project.host("printf '1\n2\n3\nuser\n' >new/a%b");
    sh(&project.fork.merges_folder(), &format!("cp '{}'/tests/merge/records-1/* .", env!("CARGO_MANIFEST_DIR")));
    assert_eq!(outcomes(&project.merge(&[]).review), ["combined changed new/a%b"]);
    assert_eq!(project.host("xargs <new/a%b"), "fork 2 3 user\n");
}

#[test]
fn a_record_of_a_later_version_stops_the_merge() {
    let project = Project::new(":");
    fs::write(project.fork.merges_folder().join("1.jsonl"), "{\"version\":2}\n").unwrap();
    let error = merge::review(&project.fork, &project.destination()).unwrap_err();
    assert!(vmtool_base::text::describe(&error).contains("version 2"), "{error}");
}

#[test]
fn a_list_of_undone_calls_of_version_1_stays_readable() {
    let project = Project::new(":");
    let store = project.journal();
    fs::create_dir_all(store.steps_folder()).unwrap();
    fs::write(store.steps_folder().with_file_name("undone.json"), include_str!("../formats/1/undone.json")).unwrap();
    assert_eq!(store.update_undone_calls().unwrap().undone, ["0a1b2c3d:1".to_owned()].into());
}
