//! Tests journals that a kill or a compromised VMM could leave. The end-to-end tests cover ordinary ones.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::record::FileState;
use super::*;
use crate::host::{self, BirthTime};

/// A share, a folder outside it, and a journal with an empty first step.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        for folder in ["share", "outside", "steps/0000000001"] {
            fs::create_dir_all(fixture.path(folder)).unwrap();
        }
        for file in ["share/f", "outside/f"] {
            fs::write(fixture.path(file), "kept").unwrap();
        }
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn state(&self, name: &str) -> FileState {
        (&host::stat_at(rustix::fs::CWD, self.path(name).as_os_str(), BirthTime::Ignore).unwrap()).into()
    }

    /// Writes `records` as a step that has no end and a partial last line.
    /// Then it forces an undo, and returns the obstacles.
    fn undo(&self, records: &[Value]) -> Result<Vec<Obstacle>, JournalError> {
        let heading = json!({"version": 1, "call": "a:1", "label": "", "part": 0, "time": 0, "undoes": null});
        let lines: String = [&heading].into_iter().chain(records).map(|line| format!("{line}\n")).collect();
        fs::write(self.path("steps/0000000001/records"), lines + "{\"remo").unwrap();
        let journal = Journal::open(&self.path("steps"), vec![self.path("share")])?;
        let plan = journal.plan(&journal.steps()[0])?;
        let obstacles = plan.obstacles.clone();
        plan.apply(Owner { call: "undo:2".into(), label: String::new() })?;
        Ok(obstacles)
    }
}

#[test]
fn a_last_record_whose_change_was_never_made_is_skipped() {
    let fixture = Fixture::new();
    let file = fixture.path("share/f");
    let other = fixture.path("share/g");
    let state = fixture.state("share/f");
    for record in [
        json!({"removed": {"path": file, "saved": {"state": state, "content": {"file": 1}}}}),
        json!({"renamed": {"from": file, "to": other, "moved": state, "replaced": null, "exchange": false}}),
        json!({"created": {"path": other, "run": 1, "folder": false}}),
    ] {
        assert_eq!((fixture.undo(&[record]).unwrap(), fixture.state("share/f")), (vec![], state));
        fs::remove_dir_all(fixture.path("steps/0000000002")).unwrap();
    }
}

#[test]
fn a_record_of_a_git_folder_outside_the_roots_is_damage() {
    let fixture = Fixture::new();
    let forged = |folder| json!({"restored": {"git_dir": fixture.path(folder), "updates": []}});
    assert!(matches!(fixture.undo(&[forged("outside")]), Err(JournalError::Damaged { step: 1, .. })));
    assert_eq!(fixture.undo(&[forged("share")]).unwrap(), []);
}

#[test]
fn a_record_of_a_path_outside_the_roots_is_damage() {
    let fixture = Fixture::new();
    for path in ["outside/f", "share/../outside/f"] {
        let forged = json!({"created": {"path": fixture.path(path), "run": 1, "folder": false}});
        assert!(matches!(fixture.undo(&[forged]), Err(JournalError::Damaged { step: 1, .. })));
    }
}

#[test]
fn a_record_that_creates_a_root_itself_is_damage() {
    let fixture = Fixture::new();
    let whole_share = json!({"created": {"path": fixture.path("share"), "run": 1, "folder": true}});
    assert!(matches!(fixture.undo(&[whole_share]), Err(JournalError::Damaged { step: 1, .. })));
}

#[test]
fn an_undo_follows_no_symlink_in_the_journal_or_the_share() {
    let fixture = Fixture::new();
    std::os::unix::fs::symlink(fixture.path("outside"), fixture.path("share/link")).unwrap();
    std::os::unix::fs::symlink(fixture.path("outside/f"), fixture.path("steps/0000000001/1")).unwrap();
    let stolen = json!({"state": fixture.state("outside/f"), "content": {"file": 1}});
    let records = [
        json!({"removed": {"path": fixture.path("share/stolen"), "saved": stolen}}),
        json!({"created": {"path": fixture.path("share/link/f"), "run": 1, "folder": false}}),
    ];
    assert_eq!(fixture.undo(&records).unwrap(), [Obstacle::File(fixture.path("share/stolen"), Conflict::NotKept)]);
    assert!(fixture.path("outside/f").exists() && !fixture.path("share/stolen").exists());
}

/// Waits for longer than the time in which a change after a kill can pass for the call's.
fn pause() {
    std::thread::sleep(Duration::from_millis(500));
}

impl Fixture {
    fn recorder(&self, budget: u64) -> Recorder {
        Recorder::new(&self.path("steps"), budget, Owner { call: "a:1".into(), label: String::new() }, None).unwrap()
    }

    /// Appends `text` to the shared file, and journals it as the file server would.
    fn append(&self, recorder: &mut Recorder, text: &str) {
        let path = self.path("share/f");
        let stat = |file: &File| host::stat(file).unwrap();
        let mut file = File::options().append(true).open(&path).unwrap();
        recorder
            .save_before_change(
                FileRef { path: &path, file: file.as_fd(), stat: &stat(&file), origin: None },
                Some(APPEND_OFFSET),
            )
            .unwrap();
        file.write_all(text.as_bytes()).unwrap();
        recorder.note_changed(&stat(&file));
    }

    fn obstacles(&self) -> Vec<Obstacle> {
        let journal = Journal::open(&self.path("steps"), vec![self.path("share")]).unwrap();
        journal.plan(&journal.steps()[0]).unwrap().obstacles
    }
}

#[test]
fn after_a_kill_a_write_that_followed_a_pause_belongs_to_the_call() {
    let fixture = Fixture::new();
    let mut recorder = fixture.recorder(u64::MAX);
    fixture.append(&mut recorder, "one");
    recorder.tick();
    pause();
    recorder.tick();
    fixture.append(&mut recorder, "two");
    drop(recorder);
    assert_eq!(fixture.obstacles(), []);
}

#[test]
fn a_write_long_after_a_kill_is_a_conflict() {
    let fixture = Fixture::new();
    let mut recorder = fixture.recorder(u64::MAX);
    fixture.append(&mut recorder, "one");
    recorder.tick();
    fixture.append(&mut recorder, "two");
    drop(recorder);
    pause();
    fs::write(fixture.path("share/f"), "the user's").unwrap();
    assert_eq!(fixture.obstacles(), [Obstacle::File(fixture.path("share/f"), Conflict::Changed)]);
}

#[test]
fn a_call_that_exceeds_its_budget_is_abandoned_and_marked() {
    let fixture = Fixture::new();
    let mut recorder = fixture.recorder(10_000);
    let path = fixture.path("share/again");
    for _ in 0..1000 {
        let create = NameChange::Create { path: &path, is_folder: false, original_inode: None };
        recorder.record_name_change(&[], create, || Ok(())).unwrap();
    }
    let owner = Owner { call: "a:1".into(), label: String::new() };
    assert!(recorder.switch_owner(owner.clone(), &[]).is_incomplete);
    assert!(fixture.path("steps/0000000002/records").metadata().unwrap().len() < 11_000);
    assert_eq!(fixture.obstacles(), [Obstacle::Call(owner)]);
}

#[test]
fn a_new_step_follows_those_of_other_writers_even_after_a_trim() {
    let fixture = Fixture::new();
    let mut ours = fixture.recorder(10_000);
    let mut theirs = fixture.recorder(10_000);
    let next = |recorder: &mut Recorder| {
        let number = recorder.step().unwrap().number;
        recorder.end_step(StepOutcome::Finished);
        number
    };
    assert_eq!(
        [next(&mut ours), next(&mut theirs), next(&mut ours), next(&mut theirs), next(&mut theirs)],
        [2, 3, 4, 5, 6]
    );
    for number in 1..=5 {
        fs::remove_dir_all(fixture.path("steps").join(record::step_name(number))).unwrap();
    }
    assert_eq!(next(&mut ours), 7);
}
