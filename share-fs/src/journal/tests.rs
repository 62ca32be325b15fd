//! Journals that a kill or a VMM in the guest's hands could leave. The end-to-end tests cover honest ones.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::record::State;
use super::*;

struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(tempfile::tempdir().unwrap());
        ["share", "outside", "steps/0000000001"]
            .iter()
            .for_each(|folder| fs::create_dir_all(scene.path(folder)).unwrap());
        ["share/f", "outside/f"].iter().for_each(|file| fs::write(scene.path(file), "kept").unwrap());
        scene
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn state(&self, name: &str) -> State {
        (&crate::host::stat_at(rustix::fs::CWD, self.path(name).as_os_str(), false).unwrap()).into()
    }

    /// A forced undo of one step that has no end, and whose last line is torn. Returns its obstacles.
    fn undo(&self, records: &[Value]) -> Result<Vec<Obstacle>, JournalError> {
        let heading = json!({"version": 1, "call": "a:1", "label": "", "part": 0, "time": 0, "undoes": null});
        let lines: String = [&heading].into_iter().chain(records).map(|line| format!("{line}\n")).collect();
        fs::write(self.path("steps/0000000001/records"), lines + "{\"remo").unwrap();
        let journal = Journal::open(&self.path("steps"), vec![self.path("share")])?;
        let plan = journal.plan(&journal.steps()[0])?;
        let obstacles = plan.obstacles.clone();
        plan.carry_out(Owner { call: "undo:2".into(), label: String::new() }).map(|()| obstacles)
    }
}

#[test]
fn a_last_record_whose_change_was_never_made_is_passed_over() {
    let scene = Scene::new();
    let (file, other, state) = (scene.path("share/f"), scene.path("share/g"), scene.state("share/f"));
    for record in [
        json!({"removed": {"path": file, "saved": {"state": state, "content": {"file": 1}}}}),
        json!({"renamed": {"from": file, "to": other, "moved": state, "replaced": null, "exchange": false}}),
        json!({"created": {"path": other, "run": 1, "folder": false}}),
    ] {
        assert_eq!((scene.undo(&[record]).unwrap(), scene.state("share/f")), (vec![], state));
        fs::remove_dir_all(scene.path("steps/0000000002")).unwrap();
    }
}

#[test]
fn a_forged_journal_reaches_nothing_outside_its_roots() {
    let scene = Scene::new();
    for path in ["outside/f", "share/../outside/f"] {
        let forged = json!({"created": {"path": scene.path(path), "run": 1, "folder": false}});
        assert!(matches!(scene.undo(&[forged]), Err(JournalError::Damaged { step: 1, .. })));
    }
    let whole_share = json!({"created": {"path": scene.path("share"), "run": 1, "folder": true}});
    assert!(matches!(scene.undo(&[whole_share]), Err(JournalError::Damaged { step: 1, .. })));

    std::os::unix::fs::symlink(scene.path("outside"), scene.path("share/link")).unwrap();
    std::os::unix::fs::symlink(scene.path("outside/f"), scene.path("steps/0000000001/1")).unwrap();
    let stolen = json!({"state": scene.state("outside/f"), "content": {"file": 1}});
    let records = [
        json!({"removed": {"path": scene.path("share/stolen"), "saved": stolen}}),
        json!({"created": {"path": scene.path("share/link/f"), "run": 1, "folder": false}}),
    ];
    assert_eq!(scene.undo(&records).unwrap(), [Obstacle::File(scene.path("share/stolen"), Problem::NotKept)]);
    assert!(scene.path("outside/f").exists() && !scene.path("share/stolen").exists());
}

impl Scene {
    fn recorder(&self, budget: u64) -> Recorder {
        Recorder::new(&self.path("steps"), budget, Owner { call: "a:1".into(), label: String::new() }, None).unwrap()
    }

    /// As the file server would.
    fn append(&self, recorder: &mut Recorder, text: &str) {
        let (path, stat) =
            (self.path("share/f"), |file: &File| crate::host::stat_at(file, "".as_ref(), false).unwrap());
        let mut file = File::options().append(true).open(&path).unwrap();
        recorder
            .before_changing(Subject { path: &path, file: file.as_fd(), stat: &stat(&file) }, Some(THE_END))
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
fn after_a_kill_a_write_that_followed_a_pause_is_the_calls_and_a_later_one_is_not() {
    let (scene, pause) = (Scene::new(), || std::thread::sleep(Duration::from_millis(500)));
    let mut recorder = scene.recorder(u64::MAX);
    scene.append(&mut recorder, "one");
    recorder.tick();
    pause();
    recorder.tick();
    scene.append(&mut recorder, "two");
    drop(recorder);
    assert_eq!(scene.obstacles(), []);
    pause();
    fs::write(scene.path("share/f"), "the user's").unwrap();
    assert_eq!(scene.obstacles(), [Obstacle::File(scene.path("share/f"), Problem::Changed)]);
}

#[test]
fn a_call_that_makes_records_without_end_is_cut_off_and_marked() {
    let scene = Scene::new();
    let (mut recorder, path) = (scene.recorder(10_000), scene.path("share/again"));
    for _ in 0..1000 {
        recorder.around(&[], Intent::Create { path: &path, is_folder: false, was: None }, || Ok(())).unwrap();
    }
    let owner = Owner { call: "a:1".into(), label: String::new() };
    assert!(recorder.hand_over(owner.clone(), &[]).is_incomplete);
    assert!(scene.path("steps/0000000002/records").metadata().unwrap().len() < 11_000);
    assert_eq!(scene.obstacles(), [Obstacle::Call(owner)]);
}

#[test]
fn a_new_step_follows_those_of_other_writers_even_after_a_trim() {
    let scene = Scene::new();
    let (mut ours, mut theirs) = (scene.recorder(10_000), scene.recorder(10_000));
    let next = |recorder: &mut Recorder| {
        let number = recorder.step().unwrap().number;
        recorder.end_step(true);
        number
    };
    assert_eq!(
        [next(&mut ours), next(&mut theirs), next(&mut ours), next(&mut theirs), next(&mut theirs)],
        [2, 3, 4, 5, 6]
    );
    (1..=5).for_each(|number| fs::remove_dir_all(scene.path("steps").join(record::step_name(number))).unwrap());
    assert_eq!(next(&mut ours), 7);
}
