//! What the guest cannot see, and must not damage: other worktrees, files behind hard links, and a replaced workspace.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm};

const MAKE_REPOSITORY: &str = "git init -q -b main; echo 1 > f; git add f; git commit -qm first";

#[test]
fn a_worktree_outside_keeps_its_records_and_a_deleted_one_is_pruned() {
    let (project, mut session) = shared_vm();
    project.host(&format!(
        "{MAKE_REPOSITORY}; git worktree add -q ../other; git worktree add -q ../gone; rm -r ../gone
         (cd ../other; echo staged > g; git add g); touch -d '-1 year' .git/worktrees/other/*"
    ));
    session.allowed(
        "git gc -q --prune=now; git branch -m other renamed; git worktree add -q inner; git worktree remove inner",
    );
    let pruned = session.text("bash", json!({"command": "git worktree prune"}));
    assert!(pruned.contains("[vmtool: rule git-worktree refused "), "{pruned}");
    session.denied("git-worktree", &["mv .git/worktrees .git/moved", ": > .git/worktrees/other/index"]);
    assert_eq!(project.host("ls .git/worktrees; cd ../other; git status -sb; git fsck"), "other\n## renamed\nA  g\n");
}

#[test]
fn a_change_to_a_file_that_is_linked_to_a_store_changes_only_the_projects_copy() {
    let (project, mut session) = shared_vm();
    project.host(
        "mkdir ../store modules elsewhere; for name in appended emptied mode mapped twice held; do
           echo store > ../store/$name; ln ../store/$name modules; done
         ln ../store/twice elsewhere; echo own > inner; ln inner elsewhere",
    );
    let store = "cd ../store; stat -c '%n %a %y' *; cat *";
    let before = project.host(store);
    let inode = project.host("stat -c %i inner");
    let seen = session.allowed(
        "echo more >> inner; cd modules; exec 3< appended; echo more >> appended; : > emptied; chmod +x mode; echo more >> twice
         printf S | dd of=mapped conv=notrunc status=none; exec 4>> held; rm held; echo more 2>&- >&4 || true; cat - ../elsewhere/* <&3",
    );
    assert_eq!(seen, "store\nmore\nown\nmore\nstore\nmore\n");
    assert_eq!(project.host(store), before);
    assert_eq!(project.host("stat -c %i elsewhere/inner"), inode);
    let project_side = "cd modules; ls -A; cat *; test -x mode; test twice -ef ../elsewhere/twice";
    assert_eq!(
        project.host(project_side),
        "appended\nemptied\nmapped\nmode\ntwice\nstore\nmore\nStore\nstore\nstore\nmore\n"
    );

    project.host("echo host >> modules/appended");
    assert_eq!(session.sh("tail -n1 modules/appended; sync -f /workspace"), "host\n");
    project.run_vmtool("undo --yes --force").ok();
    assert_eq!(project.host("cat modules/* | uniq -c | xargs"), "6 store\n");
    assert_eq!(project.host(store), before);
}

#[test]
fn the_workspaces_file_system_can_be_synced() {
    let (_project, mut session) = shared_vm();
    session.sh("echo x > f; sync -f /workspace; sync -f /usr/bin");
}

#[test]
fn a_workspace_that_is_replaced_gets_a_new_vm_and_its_backup_stays_as_it_was() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    a_move_during_a_command_stops_its_writes(&project, &mut session);
    a_workspace_that_is_deleted_and_made_again_is_used(&project, &mut session);
}

fn a_move_during_a_command_stops_its_writes(project: &Project, session: &mut Session) {
    let running = session
        .begin_until_ready("exec 3> log; echo ready; for n in $(seq 400); do echo line >&3 || break; sleep .05; done");
    project.host("cd ..; mv project backup; mkdir project; cp backup/log log-then");
    let answer = session.finish(running);
    assert!(answer["result"]["exitCode"] == 0 || answer["error"].to_string().contains("moved or replaced"), "{answer}");
    let text = session.text("bash", json!({"command": "echo new > made; ls"}));
    assert!(text.starts_with("made\n") && text.contains("was moved or replaced on the host, so a new VM"), "{text}");
    assert_eq!(project.host("ls . ../backup; cmp ../backup/log ../log-then"), ".:\nmade\n\n../backup:\nlog\n");
}

fn a_workspace_that_is_deleted_and_made_again_is_used(project: &Project, session: &mut Session) {
    project.host("cd ..; rm -r project; mkdir project");
    session.call("write", json!({"path": "again", "content": ""}));
    assert_eq!(project.host("ls"), "again\n");
}

#[test]
fn git_lfs_works_as_on_the_host_and_a_filter_that_cannot_run_fails_the_command() {
    let project = Project::default();
    project.set_git_user();
    project.host(&format!(
        "{MAKE_REPOSITORY}; git lfs install; git lfs track '*.bin'; head -c 1M /dev/urandom > old.bin; cp old.bin ../old.bin
         git config --global filter.shout.clean 'tr a-z A-Z'; git config --global filter.gone.clean no-such-program
         git config --global filter.cipher.clean 'openssl enc -aes128 -k made-up-password'
         printf '*.%s filter=%s\\n' up shout raw gone enc cipher >> .gitattributes; git add .; git commit -qm lfs; rm old.bin"
    ));
    let mut session = project.serve(&[]);
    the_users_filters_work_in_the_guest(&project, &mut session);
    a_filter_that_is_missing_or_withheld_fails_the_command(&project, &mut session);
    an_undo_keeps_the_lfs_objects_that_the_users_branch_needs(&project);
}

fn the_users_filters_work_in_the_guest(project: &Project, session: &mut Session) {
    session.allowed(
        "git checkout -q old.bin; head -c 1M /dev/urandom > new.bin; echo quiet > a.up; git add .; git commit -qm new",
    );
    let found = project
        .host("cmp old.bin ../old.bin; git lfs fsck > /dev/null; git show HEAD:new.bin | tail -n1; git show HEAD:a.up");
    assert_eq!(found, "size 1048576\nQUIET\n");
}

fn a_filter_that_is_missing_or_withheld_fails_the_command(project: &Project, session: &mut Session) {
    session.sh("echo raw | tee a.raw a.enc a.bin; not git add a.raw; not git add a.enc; not grep made-up ~/.gitconfig
         git=$(command -v git); PATH=/nowhere not $git add a.bin");
    assert_eq!(project.host("git diff --cached --name-only"), "");
}

fn an_undo_keeps_the_lfs_objects_that_the_users_branch_needs(project: &Project) {
    project.host("git branch keep; rm a.raw a.enc a.bin");
    project.run_vmtool("undo --yes --to 1").ok();
    assert_eq!(project.host("git checkout -q keep; stat -c %s new.bin"), "1048576\n");
}
