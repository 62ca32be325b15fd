//! A journal whose files have been cut, zeroed or changed.

use std::fs;

use vmtool_tests::Project;

use super::{tree, undo};

/// Returns copies of `bytes` that are cut, partly zeroed or have a bit flipped, each with a description.
fn damaged_versions(bytes: &[u8]) -> Vec<(String, Vec<u8>)> {
    let line_ends = (1..bytes.len()).filter(|at| bytes[at - 1] == b'\n').take(12);
    let cuts = [0, bytes.len() / 2, bytes.len() - 1].into_iter().chain(line_ends);
    let mut versions: Vec<_> = cuts.map(|at| (format!("cut at {at}"), bytes[..at].to_vec())).collect();
    for range in [0..bytes.len(), bytes.len() / 2..bytes.len(), bytes.len() / 3..bytes.len() / 2] {
        let mut zeroed = bytes.to_vec();
        zeroed[range.clone()].fill(0);
        versions.push((format!("zeroed in {range:?}"), zeroed));
    }
    for at in (0..bytes.len()).step_by(bytes.len() / 12 + 1).chain([11.min(bytes.len() - 1), bytes.len() - 1]) {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 1 << (at % 8);
        versions.push((format!("flipped at {at}"), flipped));
    }
    versions
}

#[test]
fn damage_to_any_file_of_a_journal_is_named_and_nothing_is_changed() {
    let project = Project::default();
    project.host("seq 5 > edited; seq 3000 > removed; seq 9 > replaced");
    let original = tree(&project);
    let mut session = project.serve(&[]);
    session.sh("echo earlier > other");
    session.sh("echo new > edited; rm removed; echo new > t; mv t replaced; mkdir made");
    drop(session);
    let before = tree(&project);
    damage_to_a_step_stops_an_undo(&project);
    damage_to_the_description_stops_an_undo_or_is_harmless(&project);
    assert_eq!(tree(&project), before);
    undo(&project, "--to 1");
    assert_eq!(tree(&project), original);
}

fn damage_to_a_step_stops_an_undo(project: &Project) {
    let files = project.host("find ~/.local/state/vmtool/journal -path '*/steps/*2/*' -type f");
    assert_eq!(files.lines().count(), 5, "{files}");
    for file in files.lines() {
        let bytes = fs::read(file).unwrap();
        for (how, damaged) in damaged_versions(&bytes) {
            fs::write(file, damaged).unwrap();
            for command in ["undo --yes", "undo --yes --force --to 1"] {
                let outcome = project.run_vmtool(command);
                let is_named = outcome.stderr.contains("step 2 of the undo journal")
                    && outcome.stderr.contains(":2\", is damaged");
                assert!(outcome.code == Some(125) && is_named, "{file} {how}: {outcome:?}");
            }
        }
        assert!(project.run_vmtool("log").ok().contains("\n    created other\n"));
        fs::write(file, bytes).unwrap();
    }
}

/// The description holds only limits and folders, so a change to it can be harmless.
fn damage_to_the_description_stops_an_undo_or_is_harmless(project: &Project) {
    let plan = project.run_vmtool("undo --dry-run").ok();
    let description = project.host("echo -n ~/.local/state/vmtool/journal/*/journal.json");
    let bytes = fs::read(&description).unwrap();
    for (how, damaged) in damaged_versions(&bytes) {
        fs::write(&description, damaged).unwrap();
        let outcome = project.run_vmtool("undo --dry-run");
        assert!(outcome.code == Some(125) || outcome.stdout == plan, "{how}: {outcome:?}");
    }
    fs::write(description, bytes).unwrap();
}

#[test]
fn what_a_power_cut_took_from_a_step_is_a_conflict_and_the_rest_can_be_forced() {
    let project = Project::default();
    project.host("seq 5 > a; seq 9 > b");
    project.exec(&[], "echo new > a; echo added >> b").ok();
    // The end of a step, and the copy of a file that has only grown, are not synced, so a power cut can empty them.
    // The step is also dated to before the host's last boot.
    project.host(
        "cd ~/.local/state/vmtool/journal/*/steps/*1; : > end; : > $(grep -lx 9 [0-9]*)
         touch -d \"-$(($(cut -d. -f1 /proc/uptime) + 60)) seconds\" records",
    );
    super::assert_conflict(&project, "", "b cannot be put back");
    undo(&project, "--force");
    assert_eq!(project.host("cat a; tail -n2 b"), "1\n2\n3\n4\n5\n9\nadded\n");
}
