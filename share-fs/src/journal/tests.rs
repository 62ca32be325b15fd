//! Journals that a kill or a VMM in the guest's hands could leave. The end-to-end tests cover honest ones.

use std::fs;
use std::path::PathBuf;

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
        assert!(matches!(scene.undo(&[forged]), Err(JournalError::Damaged(1))));
    }
    let whole_share = json!({"created": {"path": scene.path("share"), "run": 1, "folder": true}});
    assert!(matches!(scene.undo(&[whole_share]), Err(JournalError::Damaged(1))));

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
