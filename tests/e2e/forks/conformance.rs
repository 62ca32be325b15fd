//! The file-system suites and the model test, inside a fork.

use vmtool_tests::{Project, Session};

use super::{EXACT_TREE, IN_FORK};
use crate::conformance::{fsx_config, pjdfstest};
use crate::model::{Random, VIEW};

/// Fills a folder with the names that the model's operations use.
const FILL: &str =
    "mkdir -p a/a a/b/c b/c; for f in a/c a/a/a a/b/a a/b/c/a b/a b/c/b c; do echo $f > $f; done; ln -s a b/b";

/// Runs fsx with each seed on a file of the workspace, and checks that it ends as it does on the host.
fn fsx(project: &Project, session: &mut Session, seeds: &[u32], operations: u32) {
    project.write("fsx.toml", fsx_config());
    for seed in seeds {
        let run = format!("fsx -f fsx.toml -S {seed} -N {operations}");
        project.write(format!("fsx-{seed}"), "lower");
        assert!(session.sh(&format!("{run} fsx-{seed}")).contains("A-OK"));
        let on_host = project.host(&format!("{run} ../fsx > /dev/null; md5sum < ../fsx"));
        assert_eq!(session.sh(&format!("md5sum < fsx-{seed}")), on_host);
        assert_eq!(project.read(format!("fsx-{seed}")), "lower");
    }
}

/// Makes random changes in three folders that the workspace already has, each with its own oracle:
///
/// - The sessions take turns to change `guest`, which must match a twin that gets the same commands on the host.
/// - The host changes `host`, which the guest must see exactly.
/// - Both change `both`, which must look the same to the running VM as to a new one, which has cached nothing.
fn compare_views(project: &Project, sessions: &mut [Session], seed: u64, rounds: usize) {
    // The twin's times differ, and a folder's size and link count depend on the file system.
    let portable_view = VIEW
        .replace("-printf '%p %y %m %s %n %T@ %l\\n'", "-type d -printf '%p %m\\n' -o -printf '%p %y %m %s %n %l\\n'");
    project.host(&format!("for d in guest host both ../twin; do (mkdir $d; cd $d; {FILL}); done"));
    let lower = project.host(&format!("cd guest; {EXACT_TREE}"));
    let mut random = Random(seed);
    let mut history = Vec::new();
    for round in 0..rounds {
        let [own, hosts, both_on_host, both_in_guest] = [(); 4].map(|()| {
            (0..random.below(5)).map(|_| format!("({}) 2>/dev/null || true\n", random.operation())).collect::<String>()
        });
        history.push(format!("guest:\n{own}host:\n{hosts}both, host:\n{both_on_host}both, guest:\n{both_in_guest}"));
        let context = format!("seed {seed}, round {round}, after:\n{}", history[round.saturating_sub(3)..].concat());
        let expected = project.host(&format!(
            "cd both\n{both_on_host}cd ../../twin\n{own}{portable_view}\ncd ../project/host\n{hosts}{VIEW}"
        ));
        let session = &mut sessions[round % sessions.len()];
        let seen = session.sh(&format!(
            "cd guest\n{own}{portable_view}\ncd ../host; {VIEW}; echo both; cd ../both\n{both_in_guest}{VIEW}"
        ));
        let (seen, cached) = seen.split_once("both\n").unwrap();
        assert_eq!(seen, expected, "{context}");
        if round % 8 == 7 {
            assert_eq!(cached, project.exec(IN_FORK, &format!("cd both; {VIEW}")).ok(), "{context}");
        }
    }
    assert_eq!(project.host(&format!("cd guest; {EXACT_TREE}")), lower);
}

#[test]
fn pjdfstest_fsx_and_the_model_test_pass_in_a_fork() {
    let project = Project::default();
    project.host("mkdir t");
    let mut session = project.serve(IN_FORK);
    pjdfstest(&project, &mut session);
    fsx(&project, &mut session, &[1], 500);
    compare_views(&project, &mut [session], 1, 8);
}

mod slow {
    use super::*;

    #[test]
    fn long_fsx_runs_pass_in_a_fork() {
        let project = Project::default();
        fsx(&project, &mut project.serve(IN_FORK), &[2, 3], 10_000);
    }

    #[test]
    fn the_model_test_passes_over_more_seeds() {
        for seed in 2..5 {
            let project = Project::default();
            compare_views(&project, &mut [project.serve(IN_FORK)], seed, 32);
        }
    }

    #[test]
    fn the_model_test_passes_with_two_vms_and_with_strict_sync() {
        let project = Project::default();
        let mut sessions = [project.serve(IN_FORK), project.serve(&["--fork", "a", "--strict-sync"])];
        compare_views(&project, &mut sessions, 6, 32);
    }
}
