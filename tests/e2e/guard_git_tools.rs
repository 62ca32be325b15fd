//! The guard lets everyday tools keep their harmless settings and files in a repository.

use vmtool_tests::shared_vm;

#[test]
fn what_tools_note_in_a_repository_is_allowed() {
    let (project, mut session) = shared_vm();
    project.host("git init -qb main");
    session.allowed(
        "GIT_CONFIG_GLOBAL=$PWD/global git maintenance register
         git config lfs.https://git.test/a.git/info/lfs.access basic
         git config branch.main.gh-merge-base develop
         echo https://git.test/hooks > .git/hooks/docs.url",
    );
    assert_eq!(project.host("git config maintenance.strategy"), "incremental\n");
    session.denied("git-hook", &["mv .git/hooks/docs.url .git/hooks/pre-commit"]);
    session.denied("git-config", &["git config lfs.customtransfer.x.path ./x"]);
}
