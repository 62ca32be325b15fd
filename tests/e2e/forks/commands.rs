//! The commands and refusals around forks that need no VM.

use vmtool_tests::{Project, run};

use super::{folder_of, list, repository};

#[test]
fn a_fork_is_created_listed_and_removed() {
    let project = repository();
    assert!(project.run_vmtool("fork list").ok().starts_with("There are no forks"));
    assert!(project.run_vmtool("status --fork b").ok().contains("b (not created yet)"));
    for name in ["b", "a"] {
        project.run_vmtool(&format!("fork new {name}")).ok();
    }
    project.run_vmtool("fork new a").refused("there is already a fork a");
    let forks = list(&project);
    assert_eq!(forks.iter().map(|fork| &fork["name"]).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(forks[0]["startCommit"], project.host("git rev-parse HEAD").trim());
    assert!(project.run_vmtool("status").ok().contains("this workspace has: a b"));

    let in_subfolder = run(project.vmtool(&["fork", "rm", "a"]).current_dir(project.workspace.join("src")));
    assert_eq!(in_subfolder.ok(), "Removed the fork a.\n");
    for command in ["fork rm a", "fork new c --from a", "undo --fork a", "log --fork a", "diff --fork a"] {
        project.run_vmtool(command).refused("there is no fork a");
    }
    assert_eq!(project.host("ls -A ~/.local/state/vmtool/forks/*"), "b\n");
}

#[test]
fn a_bad_name_is_refused() {
    let project = Project::default();
    for name in ["../a", "a/b", ".a", "a..b", "a.lock"] {
        project.run_vmtool(&format!("exec --fork {name} -- true")).refused("a fork's name");
        project.run_vmtool(&format!("fork rm {name} --yes")).refused("a fork's name");
    }
}

#[test]
fn what_cannot_stay_in_the_fork_is_refused() {
    let project = repository();
    for command in ["exec --session 1 --fork a -- true", "shell --session 1 --fork a", "tool ls --session 1 --fork a"] {
        project.run_vmtool(command).refused("cannot be used with");
    }
    for command in ["gc", "init"] {
        project.run_vmtool(&format!("{command} --fork a")).refused("unexpected argument '--fork'");
    }
    for command in ["upload", "download"] {
        project.run_vmtool(&format!("{command} --remote false --fork a")).refused("leave out --fork");
    }
    project.run_vmtool("pi --model m --fork a").refused("put it first");
    project.host("git worktree add -q ../trees/linked");
    for (workspace, mount, overlap) in [
        (".", "src", "the workspace"),
        (".", "top", "the workspace"),
        ("../trees/linked", "../trees", "the workspace"),
        ("../trees/linked", ".", "the repository"),
        ("src", ".git/refs", "the repository"),
    ] {
        let command = format!("exec --fork a --workspace {workspace} --mount {mount}:/mnt/x:rw -- true");
        project.run_vmtool(&command).refused(&format!("overlaps {overlap}, which --fork must leave unchanged"));
    }
    project.host("test ! -e ~/.local/state/vmtool/forks");
}

#[test]
fn without_a_usable_state_folder_nothing_runs() {
    let project = Project::default();
    project.host("mkdir -p ~/.local; touch ~/.local/state");
    project.exec(&["--fork", "a"], "touch ran").refused("cannot create the fork a");
    assert_eq!(project.host("ls"), "");
}

#[test]
fn a_fork_that_cannot_be_read_is_named_and_can_be_removed() {
    let project = Project::default();
    project.run_vmtool("fork new a").ok();
    let manifest = folder_of(&project, "a").join("fork.json");
    let later_version = project.read(&manifest).replace("\"version\": 1", "\"version\": 2");
    for (content, cause) in [(&*later_version, "it is version 2"), ("{", "cannot read the fork a")] {
        project.write(&manifest, content);
        project.exec(&["--fork", "a"], "touch ran").refused(cause);
        assert!(project.run_vmtool("fork list").stderr.contains(cause));
    }
    project.run_vmtool("fork rm a").refused("pass --yes");
    assert!(project.run_vmtool("fork rm a --yes").ok().contains("may have work that is not merged"));
    assert_eq!(project.host("ls -A . ~/.local/state/vmtool/forks/* | grep -c '^[a-z]' || true"), "0\n");
}

#[test]
fn of_several_commands_that_create_one_fork_exactly_one_succeeds() {
    let project = Project::default();
    let created = std::thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(|| project.run_vmtool("fork new a")));
        threads.map(|thread| thread.join().unwrap())
    });
    let (succeeded, failed): (Vec<_>, Vec<_>) = created.into_iter().partition(|outcome| outcome.code == Some(0));
    assert_eq!(succeeded.len(), 1, "{failed:?}");
    failed.into_iter().for_each(|outcome| outcome.refused("there is already a fork a"));
    assert_eq!(project.host("ls -A ~/.local/state/vmtool/forks/*"), "a\n");
}

#[test]
fn gc_removes_what_a_killed_command_has_left_and_keeps_the_forks_of_a_deleted_workspace() {
    let project = Project::default();
    project.host("mkdir gone");
    for name in ["a", "b"] {
        project.run_vmtool(&format!("fork new {name} --workspace gone")).ok();
    }
    project.host("rmdir gone; cd ~/.local/state/vmtool/forks/*; mv b .tmp-1");
    assert!(project.run_vmtool("gc --all").ok().contains("gone is gone, but its forks are kept"));
    assert_eq!(project.host("ls -A ~/.local/state/vmtool/forks/*"), "a\n");
    project.run_vmtool("fork rm a --workspace gone --yes").ok();
    assert_eq!(project.host("ls -A ~/.local/state/vmtool/forks/*"), "");
}
