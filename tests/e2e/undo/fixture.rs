//! Journals that earlier releases wrote. `tests/journals/README.md` says how each was made.

use vmtool_tests::{Project, run, setting};

use super::undo;

#[test]
fn a_journal_of_version_1_opens_and_undoes() {
    let project = Project::default();
    project.host(&format!(
        r#"journal=~/.local/state/vmtool/journal/$(printf %s "$PWD" | sha256sum | cut -d' ' -f1)
           mkdir -p "${{journal%/*}}"; cp -r {0}/tests/journals/1/journal "$journal"; cp -r {0}/tests/journals/1/workspace/. .
           touch -d @1000 renamed; chmod -R u+w,go-w . "$journal"; sed -i "s|/project\b|$PWD|g" "$journal"/journal.json "$journal"/steps/*/records"#,
        setting("VMTOOL_TEST_SOURCE")
    ));
    let first = project
        .host("head -qn1 ~/.local/state/vmtool/journal/*/steps/*1/records")
        .split('"')
        .nth(5)
        .unwrap()
        .to_owned();
    let diff = project.run_vmtool(&format!("diff {first}")).ok();
    assert!(diff.contains("--- a/edited\n+++ b/edited\n@@ -1 +1,2 @@\n one\n+two\n"), "{diff}");

    // The fixture's files have other times and inodes than when it was made, so the undo takes them for the user's changes.
    undo(&project, &format!("--force --to {first}"));
    let found = project
        .host("find . -mindepth 1 -printf '%P %y %m %Ts %l\\n' | LC_ALL=C sort; cat edited folder/removed moved");
    let expected = "edited f 644 1000 \nfolder d 750 1000 \nfolder/link l 777 1000 removed\nfolder/removed f 600 1000 \n\
                    moved f 644 1000 \none\nremoved\nmoved\n";
    assert_eq!(found, expected);

    project.host(r#"sed -i '1s/"version":1/"version":3/' ~/.local/state/vmtool/journal/*/steps/*1/records"#);
    for command in ["undo --yes", "gc --all"] {
        project.run_vmtool(command).refused("upgrade vmtool");
    }
}

#[test]
fn a_journal_of_version_2_opens_and_undoes() {
    let project = Project::default();
    let script = r#"mount --bind .. /mnt; cd /mnt/project
        journal=~/.local/state/vmtool/journal/$(printf %s "$PWD" | sha256sum | cut -d' ' -f1)
        mkdir -p "${journal%/*}"; cp -r $1/journal "$journal"; cp -r $1/workspace/. .; chmod -R u+w,go-w . "$journal"
        touch -d @1000 renamed; $0 undo --yes --force --to "$(grep -om1 '[0-9a-f]\{8\}:1' "$journal"/steps/*1/records)" >&2
        ls -m . folder; cat edited folder/link moved store/packed-refs; stat -c '%a %Y' folder folder/removed
        python3 -c 'import os; print(os.getxattr("folder/removed", "user.note"))'"#;
    let fixture = setting("VMTOOL_TEST_SOURCE") + "/tests/journals/2";
    let namespace =
        ["--map-current-user", "--keep-caps", "--mount", "bash", "-ec", script, &setting("VMTOOL_BIN"), &fixture];
    let expected = ".:\nedited, folder, moved, store\n\nfolder:\nlink, removed\none\nremoved\nmoved\n750 1000\n600 1000\nb'noted'\n";
    assert_eq!(run(project.command("unshare").args(namespace)).ok(), expected);
}
