# shellcheck shell=bash
# Tests that the guest has built find their fixtures on the host.

before() {
  quietly cargo init --lib --name app --vcs none
  echo fixture >fixture.txt
  cat >src/lib.rs <<'END'
#[test]
fn reads() {
    std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/fixture.txt")).unwrap();
}
END
}

work() {
  cargo test --lib | grep "^test reads"
}

after() {
  cargo test --lib | grep "^test reads"
}
