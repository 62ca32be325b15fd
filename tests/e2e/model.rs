//! Random operations by the host and by the guest, after each of which both must see the same tree.

use vmtool_tests::{Project, Session, shared_vm};

/// Prints every name with its attributes and content, and looks up names that may be absent.
pub const VIEW: &str = "find . -printf '%p %y %m %s %n %T@ %l\\n' | LC_ALL=C sort; grep -ra '' . | LC_ALL=C sort; for p in {a,b,c}{,/a,/b,/c}; do if [ -e $p ]; then echo $p; fi; done";

/// The SplitMix64 generator. It is written out here so that a seed always gives the same run.
pub struct Random(pub u64);

impl Random {
    /// Returns a number in `0..bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    /// Returns a path. There are so few names that operations often work on the results of earlier ones.
    pub fn path(&mut self) -> String {
        (0..=self.below(5) / 2)
            .map(|_| ["a", "b", "c"][usize::try_from(self.below(3)).unwrap()])
            .collect::<Vec<_>>()
            .join("/")
    }

    /// Returns a shell command that changes the tree, or fails.
    pub fn operation(&mut self) -> String {
        let (path, other, number) = (self.path(), self.path(), self.below(900) + 100);
        match self.below(14) {
            0 | 1 => format!("echo {number} > {path}"),
            2 => format!("echo {number} >> {path}"),
            3 => format!("echo {number} 1<> {path} && touch -d @1000 {path}"),
            4 => format!("echo {number} > new && mv -T new {path}"),
            5..=7 => format!("mkdir -p {path}"),
            8 => format!("rm -r {path}"),
            9 | 10 => format!("mv -T {path} {other}"),
            11 => format!("ln -T {path} {other}"),
            12 => format!("ln -sT {} {other}", &path[..1]),
            _ => format!("chmod {} {path}", [700, 755][usize::from(number % 2 == 0)]),
        }
    }
}

/// In each round the host and then the guest make random changes, and their views of the tree are compared.
pub fn compare_views(project: &Project, session: &mut Session, seed: u64, rounds: u32) {
    let mut random = Random(seed);
    let mut history = Vec::new();
    for _ in 0..rounds {
        let mut script = || {
            (0..random.below(5)).map(|_| format!("({}) 2>/dev/null || true\n", random.operation())).collect::<String>()
        };
        let on_host = script();
        let in_guest = script();
        project.host(&on_host);
        let seen = session.sh(&format!("{in_guest}{VIEW}"));
        history.push(format!("host:\n{on_host}guest:\n{in_guest}"));
        let last_rounds = history[history.len().saturating_sub(4)..].concat();
        assert_eq!(seen, project.host(VIEW), "seed {seed}, after:\n{last_rounds}");
    }
}

#[test]
fn both_sides_agree_after_every_call() {
    let (project, mut session) = shared_vm();
    compare_views(&project, &mut session, 1, 20);
}
