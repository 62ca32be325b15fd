//! A split index, and that of a SHA-256 repository, count by what they stage, as an ordinary one does.

use vmtool_tests::{Project, RemoteMachine, shared_vm};

/// Scripts that create an empty repository of each kind. The split index gets a new shared index with every write.
const KINDS: [&str; 2] = [
    "git init -q --object-format=sha256",
    "git init -q; git config core.splitIndex true; git config splitIndex.maxPercentChange 0",
];
/// Makes git rewrite the index without staging anything.
const REFRESH: &str = "touch -d @$RANDOM f; git status --short";

#[test]
fn a_refresh_of_the_index_does_not_get_in_the_way_of_an_undo() {
    let (project, mut session) = shared_vm();
    for (folder, init) in ["sha256", "split"].into_iter().zip(KINDS) {
        project.host(&format!("mkdir {folder}; cd {folder}; {init}; touch f g; git add .; git commit -qm first"));
        session.sh(&format!("cd {folder}; echo 2 > g; git add g"));
        project.host(&format!("cd {folder}; {REFRESH}; touch -d @1 f"));
        session.sh(&format!("cd {folder}; git status --short"));
        project.host(&format!("cd {folder}; {REFRESH}"));
        project.run_vmtool("undo --yes").ok();
        assert_eq!(project.host(&format!("cd {folder}; git status --short; cat g")), "", "{init}");
    }
}

#[test]
fn a_transfer_knows_the_tracked_files_and_sees_no_conflict_in_a_refresh() {
    for init in KINDS {
        let project = Project::default();
        let remote = RemoteMachine::start(&project, "");
        project.host(&format!("{init}; echo '*.log' > .gitignore; touch f kept.log; git add -f .; git status"));
        project.run_vmtool("upload").ok();
        assert_eq!(remote.project.host("ls"), "f\nkept.log\n", "{init}");

        project.host(REFRESH);
        remote.project.host("echo 2 > f; git add f");
        project.run_vmtool("download").ok();
        assert_eq!(project.host("git show :f"), "2\n", "{init}");

        // This expires the shared index that the local index needs.
        remote.project.host("find .git -name 'sharedindex.*' | xargs -r touch -d @1; touch -d @1 f; git status");
        project.run_vmtool("download").ok();
        assert_eq!(project.host("git show :f"), "2\n", "{init}");
    }
}
