//! Forks that earlier releases wrote. `tests/forks/README.md` says how each was made.

use vmtool_tests::{Project, setting};

use super::{IN_FORK, folder_of};

#[test]
fn a_fork_of_version_1_opens_and_merges() {
    let project = Project::default();
    project.host(&format!(
        r#"fork=~/.local/state/vmtool/forks/$(printf %s "$PWD" | sha256sum | cut -d' ' -f1)/a
           mkdir -p "${{fork%/*}}"; cp -r {0}/tests/forks/1/fork "$fork"; cp -r {0}/tests/forks/1/workspace/. .
           chmod -R u+w,go-w . "$fork"; sed -i "s|/project\b|$PWD|" "$fork"/fork.json
           mv "$fork"/overlay/files/dot-git "$fork"/overlay/files/.git; git init -q -b other"#,
        setting("VMTOOL_TEST_SOURCE")
    ));
    let files = "grep -R '' --exclude-dir=.git . | LC_ALL=C sort";
    let expected = "./edited:edited\n./edited:fork\n./link:edited\n./link:fork\n./merged:fork\n./moved/created:new\n\
                    ./moved/inner/kept:folder/inner/kept\n./untouched:untouched\n";
    let seen = project.exec(IN_FORK, &format!("{files}; cat .git/HEAD .git/description .git/note")).ok();
    assert_eq!(seen, format!("{expected}ref: refs/heads/main\nhost\nfork\n"));

    // Only the record of the first merge shows that this edit does not conflict with the fork's file.
    project.write("merged", "edited since\n");
    project.run_vmtool("fork merge a --yes").ok();
    assert_eq!(project.host(files), expected.replace("merged:fork", "merged:edited since"));

    let log = folder_of(&project, "a").join("overlay/log");
    project.write(&log, project.read(&log).replacen(r#"{"version":1}"#, r#"{"version":2}"#, 1));
    project.run_vmtool("fork diff a").refused("upgrade vmtool");
}
