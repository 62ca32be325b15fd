//! Copying the workspace there and back.

use std::sync::atomic::Ordering::Relaxed;

use vmtool_tests::{Far, Outcome, Project, setting};

use super::vmtool;

const COMMIT: &str = "git add -A; git -c user.name=test -c user.email=test@example.test commit -qm";
const TREE: &str =
    "find . -name .git -prune -o -printf '%p %y %m %l\\n' -type f -exec md5sum {} + | LC_ALL=C sort | cat -v";

#[track_caller]
fn assert_left(outcome: Outcome, lines: &[&str]) {
    assert!(
        outcome.code == Some(1) && lines.iter().all(|line| outcome.stderr.contains(&format!("\n  {line}"))),
        "{outcome:?}"
    );
}

#[test]
fn a_repository_goes_there_and_back_and_only_changes_travel() {
    let project = Project::default();
    let far = Far::start(&project, "");
    project.host(&format!(
        r#"git init -q; mkdir -p empty sub/deep was-folder; head -c 3000000 /dev/urandom > big; echo 1 | tee edited gone was-file was-folder/a private
           printf x > sub/deep/$'odd \xff%41\nname'; ln -s ../edited sub/link; chmod 600 private; touch script; {COMMIT} first"#
    ));
    far.project.host("rmdir $PWD");
    assert!(vmtool(&project, "upload --dry-run").ok().contains("copy sub/link\n"));
    assert_eq!(far.project.host("ls -A"), "");
    vmtool(&project, "upload").ok();
    assert_eq!(far.project.host(TREE), project.host(TREE));

    // Both indexes now have other bytes than at the upload.
    assert_eq!(far.project.host("git status --short") + &project.host("touch edited; git status --short"), "");
    far.project.host(&format!(
        "echo 2 | tee edited private; rm -r gone empty was-*; mkdir was-file; touch was-folder was-file/a; chmod +x script; ln -sfn deep sub/link
         {COMMIT} second"
    ));
    let (before, bytes) = (project.host(TREE), far.wire.bytes.load(Relaxed));
    let said = vmtool(&project, "download").ok();
    assert!(said.contains("'vmtool undo' takes it back"), "{said}");
    assert_eq!(project.host(TREE), far.project.host(TREE));
    assert_eq!(project.host("git fsck; git status --short; git log --format=%s"), "second\nfirst\n");
    for command in ["upload", "download"] {
        assert!(vmtool(&project, command).ok().starts_with("Copied 0 files"));
    }
    assert!(far.wire.bytes.load(Relaxed) - bytes < 300_000);

    assert!(vmtool(&project, "log").ok().contains("download"));

    far.project.host("git gc -q");
    vmtool(&project, "download").ok();
    assert_eq!(project.host("git fsck; git log --format=%s"), "second\nfirst\n");
    let calls = project.host("head -qn1 ~/.local/state/vmtool/journal/*/steps/*1/records");
    vmtool(&project, &format!("undo --yes --to {}", calls.split('"').nth(5).unwrap())).ok();
    assert_eq!((project.host(TREE), project.host("git log --format=%s")), (before, "first\n".into()));
}

#[test]
fn ignored_files_and_secrets_stay_where_they_are() {
    let project = Project::default();
    let far = Far::start(&project, "[guard]\ndeny-read = ['*.tfvars']");
    project.host(
        "git init -q; mkdir target sub; printf 'target/\\n*.log\\nHEAD\\n' > .gitignore; echo data > sub/.ignore; echo local > .git/info/exclude
         touch target/built a.log kept.log sub/data local later .env .env.example a.tfvars .envrc; ln .env other-name; mkfifo fifo; git add -f kept.log",
    );
    let upload = vmtool(&project, "upload");
    assert!(
        upload.stderr.contains(".env: rule secret\n  a.tfvars: rule deny-read\n  other-name: rule secret"),
        "{upload:?}"
    );
    let files = "find . -name .git -prune -o ! -type d -printf '%P\\n' | LC_ALL=C sort | xargs";
    assert_eq!(far.project.host(files), ".env.example .envrc .gitignore kept.log later sub/.ignore\n");
    far.project.host("git status; mkdir target; echo far | tee target/built .env b.tfvars; echo later >> .gitignore");

    let before = project.host(files);
    vmtool(&project, "download").ok();
    vmtool(&project, "upload").ok();
    assert_eq!((project.host(files), project.host("cat target/built .env")), (before, String::new()));
    assert_eq!(far.project.host("cat .env later"), "far\n");

    far.project.host("echo > .gitignore; echo far > a.log");
    assert_left(vmtool(&project, "download"), &["a.log: the ignore files", "target/built: the ignore files"]);
    assert_left(vmtool(&project, "download"), &["a.log\n", "target/built\n"]);
    assert_eq!(project.host("cat a.log target/built"), "");
}

#[test]
fn no_edit_is_overwritten_and_no_history_is_mixed() {
    let project = Project::default();
    let far = Far::start(&project, "");
    project
        .host(&format!("git init -q; mkdir folder; echo base | tee both mine theirs dropped folder/a; {COMMIT} first"));
    vmtool(&project, "upload").ok();
    project.host(&format!("echo near | tee both mine dropped new folder/b; {COMMIT} near"));
    far.project.host(&format!("echo far | tee both theirs new; rm -r dropped folder; {COMMIT} far"));

    assert_left(vmtool(&project, "download"), &["both\n", "dropped\n", "new\n", ".git\n"]);
    let state = "grep -r '' --exclude-dir=.git | sort | xargs; git fsck; git log -1 --format=%s";
    assert_eq!(project.host(state), "both:near dropped:near folder/b:near mine:near new:near theirs:far\nnear\n");
    assert_left(vmtool(&project, "upload"), &["both\n", "new\n", ".git\n"]);
    assert_eq!(far.project.host(state), "both:far dropped:near folder/b:near mine:near new:far theirs:far\nfar\n");

    project.host("mv both ~");
    assert_left(vmtool(&project, "download"), &["new\n"]);
    assert_eq!(project.read("both"), "far\n");
    vmtool(&project, "upload --force").ok();
    assert_eq!(far.project.host(&state.replace("git fsck; ", "")), project.host(state));
    vmtool(&project, "download").ok();

    // As in a new pod.
    far.project.host("mv $PWD $PWD.old; mkdir $PWD");
    assert!(vmtool(&project, "download").ok().contains("and removed 0"));
}

#[test]
fn a_download_that_is_cut_leaves_whole_files_and_can_be_finished() {
    let project = Project::default();
    let far = Far::start(&project, "");
    project.host("echo old | tee a b c");
    vmtool(&project, "upload").ok();
    far.project.host("echo new > a; head -c 20000000 /dev/urandom > b; rm c");
    far.wire.cut_at.store(far.wire.bytes.load(Relaxed) + 5_000_000, Relaxed);
    vmtool(&project, "download").refused("was lost");
    assert_eq!(project.host("ls -A | xargs; cat a b c"), "a b c\nnew\nold\nold\n");

    far.wire.cut_at.store(0, Relaxed);
    project.host("touch .vmtool-partial");
    assert!(vmtool(&project, "download").ok().starts_with("Copied 1 file from"));
    assert_eq!(project.host(TREE), far.project.host(TREE));

    project.host("head -c 20000000 /dev/urandom > a");
    far.wire.cut_at.store(far.wire.bytes.load(Relaxed) + 5_000_000, Relaxed);
    vmtool(&project, "upload").refused("was lost");
    vmtool_tests::wait_until("the far side has tidied up", 30, || {
        far.project.host("ls -A | xargs; cat a") == "a b\nnew\n"
    });
}

#[test]
fn a_record_of_version_1_opens_and_a_newer_one_is_refused() {
    let project = Project::default();
    let far = Far::start(&project, "");
    vmtool(&project, "upload").ok();
    let record = "~/.local/state/vmtool/transfers/*";
    project.host(&format!(
        r#"cp {}/tests/transfers/1/record.json {record}; mkdir folder; echo old > folder/$'\xff%'; ln -s folder link"#,
        setting("VMTOOL_TEST_SOURCE")
    ));
    far.project.host("echo new > link");
    vmtool(&project, "download").ok();
    assert_eq!(project.host("ls; cat link"), "link\nnew\n");
    project.host(&format!(r#"sed -i 's/"version":1/"version":2/' {record}"#));
    vmtool(&project, "download").refused("upgrade vmtool");
}
