# shellcheck shell=bash
# A dependency is built from the host's registry cache.

before() {
  quietly cargo init --name app --vcs none
  quietly cargo add one
  quietly cargo fetch
  go_offline
}

work() {
  echo 'fn main() { println!("{}", one::NAME) }' >src/main.rs
  cargo run
}

after() {
  cargo run --verbose 2>&1 | grep --count Fresh
}
