//! Third-party file-system suites, run by the same user on the share and on the host's own disk.

use std::collections::BTreeMap;

use vmtool_tests::{Project, Session, shared_vm};

/// The verdict of each case, by its name.
type Verdicts = BTreeMap<String, String>;

/// Runs `script` on the host and in the guest, and returns the cases that end differently, as `name: host -> guest`.
/// At least `min_passed` cases must pass on the host, which shows that the suite has really run.
fn differences(
    project: &Project,
    session: &mut Session,
    script: &str,
    parse: fn(&str) -> Verdicts,
    min_passed: usize,
) -> Vec<String> {
    let on_host = parse(&project.host(&format!("mkdir ../host; cd ../host; exec 2>&1\n{script}")));
    let printed = session.sh(script);
    let in_guest = parse(&printed);
    let passed = on_host.values().filter(|verdict| *verdict == "ok").count();
    assert!(passed >= min_passed, "only {passed} cases pass on the host itself: {on_host:?}");
    println!("{passed} cases pass on the host; the guest printed:\n{printed}");
    let mut differing = Vec::new();
    for (name, host_verdict) in &on_host {
        let guest_verdict = in_guest.get(name).map_or("missing", String::as_str);
        if guest_verdict != host_verdict {
            differing.push(format!("{name}: {host_verdict} -> {guest_verdict}"));
        }
    }
    differing
}

/// Returns a config for fsx that turns on all of its operations.
pub fn fsx_config() -> String {
    let weights = [
        "close_open",
        "invalidate",
        "fsync",
        "posix_fallocate",
        "punch_hole",
        "sendfile",
        "posix_fadvise",
        "copy_file_range",
    ];
    format!("[weights]\n{}", weights.map(|name| format!("{name} = 1\n")).concat())
}

/// Runs fsx with each seed in the guest and on the host, and checks that both leave the same file.
pub fn fsx(seeds: &[u32], operations: u32) {
    let (project, mut session) = shared_vm();
    project.write("fsx.toml", fsx_config());
    for seed in seeds {
        let run = format!("fsx -f fsx.toml -S {seed} -N {operations}");
        assert!(session.sh(&format!("{run} guest")).contains("A-OK"));
        project.host(&format!("{run} host; cmp host guest"));
    }
}

/// Runs these modules of CPython's tests, and returns the [`differences`].
pub fn cpython(modules: &str, min_passed: usize) -> Vec<String> {
    let parse = |printed: &str| {
        let verdict = |line: &str| {
            Some((line.strip_prefix("case ")?.split_once(' ')?.0.to_owned(), line.rsplit(' ').next()?.to_owned()))
        };
        printed.lines().filter_map(verdict).collect()
    };
    let project = Project::default();
    let runner = "import sys, unittest
class Result(unittest.TextTestResult):
    def addSuccess(self, test): print('\\ncase', test.id(), 'ok')
    def addSkip(self, test, why): print('\\ncase', test.id(), 'skipped')
    def addFailure(self, test, error): print('\\ncase', test.id(), 'failed'); super().addFailure(test, error)
    addError = addFailure
suite = unittest.defaultTestLoader.loadTestsFromNames('test.' + name for name in sys.argv[1:])
unittest.TextTestRunner(sys.stdout, resultclass=Result, verbosity=0).run(suite)";
    let script =
        format!("mkdir tmp\ncat > run.py <<'END'\n{runner}\nEND\nTMPDIR=$PWD/tmp /usr/bin/python3 -u run.py {modules}");
    differences(&project, &mut project.serve(&[]), &script, parse, min_passed)
}

/// Runs pjdfstest in the folder `t` of the session's workspace, and checks that it gives the host's results.
pub fn pjdfstest(project: &Project, session: &mut Session) {
    let parse = |printed: &str| {
        let verdict = |line: &str| {
            line.split_once(' ')
                .filter(|(name, _)| name.contains("::"))
                .map(|(name, rest)| (name.to_owned(), rest.trim().to_owned()))
        };
        printed.lines().filter_map(verdict).collect()
    };
    let config = "[features]\nposix_fallocate = {}\nrename_ctime = {}\nutime_now = {}\nutimensat = {}\n[settings]\nnaptime = 0.02\n\
        [dummy_auth]\nentries = [['root', 'root'], ['root', 'root'], ['root', 'root']]";
    let script =
        format!("echo \"{config}\" > suite.toml; mkdir -p t; NO_COLOR=1 pjdfstest -c suite.toml -p $PWD/t || true");
    let mut differing = differences(project, session, &script, parse, 200);
    // The C library knows the limit on hard links only for the file systems that it recognises.
    differing.retain(|difference| difference != "link::link_count_max: ok -> skipped");
    assert_eq!(differing, [""; 0]);
}

#[test]
fn pjdfstest_gives_the_hosts_results() {
    let (project, mut session) = shared_vm();
    pjdfstest(&project, &mut session);
}

#[test]
fn a_short_fsx_run_passes() {
    fsx(&[1], 1500);
}

#[test]
fn cpythons_mmap_and_fcntl_tests_give_the_hosts_results() {
    assert_eq!(cpython("test_mmap test_fcntl", 40), [""; 0]);
}
