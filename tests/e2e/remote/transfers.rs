//! `vmtool upload` and `vmtool download`, which copy the workspace to a remote machine and back.

use vmtool_tests::{Outcome, Project, RemoteMachine, setting, wait_until};

const COMMIT: &str = "git add -A; git -c user.name=test -c user.email=test@example.test commit -qm";
/// Prints every name outside `.git` with its type, mode, target and checksum.
const TREE: &str =
    "find . -name .git -prune -o -printf '%p %y %m %l\\n' -type f -exec md5sum {} + | LC_ALL=C sort | cat -v";

/// Checks that a transfer exited with 1, and listed each of `lines` as left out.
#[track_caller]
fn assert_left_out(outcome: Outcome, lines: &[&str]) {
    assert!(
        outcome.code == Some(1) && lines.iter().all(|line| outcome.stderr.contains(&format!("\n  {line}"))),
        "{outcome:?}"
    );
}

#[test]
fn a_repository_goes_there_and_back_and_only_changes_travel() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    project.host(&format!(
        r#"git init -q; mkdir -p empty sub/deep was-folder; head -c 3000000 /dev/urandom > big; echo 1 | tee edited gone was-file was-folder/a private
           printf x > sub/deep/$'odd \xff%41\nname'; ln -s ../edited sub/link; chmod 600 private; touch script; {COMMIT} first"#
    ));
    remote.project.host("rmdir $PWD");
    assert!(project.run_vmtool("upload --dry-run").ok().contains("copy sub/link\n"));
    assert_eq!(remote.project.host("ls -A"), "");
    project.run_vmtool("upload").ok();
    assert_eq!(remote.project.host(TREE), project.host(TREE));

    // This rewrites both indexes, so that their bytes differ from those at the upload.
    assert_eq!(remote.project.host("git status --short") + &project.host("touch edited; git status --short"), "");
    remote.project.host(&format!(
        "echo 2 | tee edited private; rm -r gone empty was-*; mkdir was-file; touch was-folder was-file/a; chmod +x script; ln -sfn deep sub/link
         {COMMIT} second"
    ));
    let before = project.host(TREE);
    let bytes = remote.relay.byte_count();
    let printed = project.run_vmtool("download").ok();
    assert!(printed.contains("'vmtool undo' takes it back"), "{printed}");
    assert_eq!(project.host(TREE), remote.project.host(TREE));
    assert_eq!(project.host("git fsck; git status --short; git log --format=%s"), "second\nfirst\n");
    for command in ["upload", "download"] {
        assert!(project.run_vmtool(command).ok().starts_with("Copied 0 files"));
    }
    assert!(remote.relay.byte_count() - bytes < 300_000);

    assert!(project.run_vmtool("log").ok().contains("download"));

    remote.project.host("git gc -q");
    project.run_vmtool("download").ok();
    assert_eq!(project.host("git fsck; git log --format=%s"), "second\nfirst\n");
    let first_download = project.host(r"grep -om1 '[0-9a-f]\{8\}:1' ~/.local/state/vmtool/journal/*/steps/*1/records");
    project.run_vmtool(&format!("undo --yes --to {first_download}")).ok();
    assert_eq!((project.host(TREE), project.host("git log --format=%s")), (before, "first\n".into()));
}

#[test]
fn ignored_files_and_secrets_stay_where_they_are() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "[guard]\ndeny-read = ['*.tfvars']");
    project.host(
        "git init -q; mkdir target sub; printf 'target/\\n*.log\\nHEAD\\n' > .gitignore; echo data > sub/.ignore; echo local > .git/info/exclude
         touch target/built a.log kept.log sub/data local later .env .env.example a.tfvars .envrc; ln .env other-name; mkfifo fifo; git add -f kept.log",
    );
    let upload = project.run_vmtool("upload");
    assert!(
        upload.stderr.contains(".env: rule secret\n  a.tfvars: rule deny-read\n  other-name: rule secret"),
        "{upload:?}"
    );
    let files = "find . -name .git -prune -o ! -type d -printf '%P\\n' | LC_ALL=C sort | xargs";
    assert_eq!(remote.project.host(files), ".env.example .envrc .gitignore kept.log later sub/.ignore\n");
    remote
        .project
        .host("git status; mkdir target; echo far | tee target/built .env b.tfvars; echo later >> .gitignore");

    let before = project.host(files);
    project.run_vmtool("download").ok();
    project.run_vmtool("upload").ok();
    assert_eq!((project.host(files), project.host("cat target/built .env")), (before, String::new()));
    assert_eq!(remote.project.host("cat .env later"), "far\n");

    remote.project.host("echo > .gitignore; echo far > a.log");
    assert_left_out(project.run_vmtool("download"), &["a.log: the ignore files", "target/built: the ignore files"]);
    assert_left_out(project.run_vmtool("download"), &["a.log\n", "target/built\n"]);
    assert_eq!(project.host("cat a.log target/built"), "");
}

#[test]
fn no_edit_is_overwritten_and_no_history_is_mixed() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    project
        .host(&format!("git init -q; mkdir folder; echo base | tee both mine theirs dropped folder/a; {COMMIT} first"));
    project.run_vmtool("upload").ok();
    project.host(&format!("echo near | tee both mine dropped new folder/b; {COMMIT} near"));
    remote.project.host(&format!("echo far | tee both theirs new; rm -r dropped folder; {COMMIT} far"));

    assert_left_out(project.run_vmtool("download"), &["both\n", "dropped\n", "new\n", ".git\n"]);
    let state = "grep -r '' --exclude-dir=.git | sort | xargs; git fsck; git log -1 --format=%s";
    assert_eq!(project.host(state), "both:near dropped:near folder/b:near mine:near new:near theirs:far\nnear\n");
    assert_left_out(project.run_vmtool("upload"), &["both\n", "new\n", ".git\n"]);
    assert_eq!(remote.project.host(state), "both:far dropped:near folder/b:near mine:near new:far theirs:far\nfar\n");

    project.host("mv both ~");
    assert_left_out(project.run_vmtool("download"), &["new\n"]);
    assert_eq!(project.read("both"), "far\n");
    project.run_vmtool("upload --force").ok();
    assert_eq!(remote.project.host(&state.replace("git fsck; ", "")), project.host(state));
    project.run_vmtool("download").ok();

    // The remote workspace is new and empty, as in a new container. That must not delete the local files.
    remote.project.host("mv $PWD $PWD.old; mkdir $PWD");
    assert!(project.run_vmtool("download").ok().contains("and removed 0"));
}

#[test]
fn a_download_that_is_cut_leaves_whole_files_and_can_be_finished() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    project.host("echo old | tee a b c");
    project.run_vmtool("upload").ok();
    remote.project.host("echo new > a; head -c 20000000 /dev/urandom > b; rm c");
    remote.relay.cut_after(5_000_000);
    project.run_vmtool("download").refused("was lost");
    assert_eq!(project.host("ls -A | xargs; cat a b c"), "a b c\nnew\nold\nold\n");

    remote.relay.restore();
    project.host("touch .vmtool-partial");
    assert!(project.run_vmtool("download").ok().starts_with("Copied 1 file from"));
    assert_eq!(project.host(TREE), remote.project.host(TREE));

    project.host("head -c 20000000 /dev/urandom > a");
    remote.relay.cut_after(5_000_000);
    project.run_vmtool("upload").refused("was lost");
    wait_until("the remote machine has removed the partial file", 30, || {
        remote.project.host("ls -A | xargs; cat a") == "a b\nnew\n"
    });
}

#[test]
fn a_record_of_version_1_opens_and_a_newer_one_is_refused() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    project.run_vmtool("upload").ok();
    let record = "~/.local/state/vmtool/transfers/*";
    project.host(&format!(
        r#"cp {}/tests/transfers/1/record.json {record}; mkdir folder; echo old > folder/$'\xff%'; ln -s folder link"#,
        setting("VMTOOL_TEST_SOURCE")
    ));
    remote.project.host("echo new > link");
    project.run_vmtool("download").ok();
    assert_eq!(project.host("ls; cat link"), "link\nnew\n");
    project.host(&format!(r#"sed -i 's/"version":1/"version":2/' {record}"#));
    project.run_vmtool("download").refused("upgrade vmtool");
}
