# shellcheck shell=bash
# Work in a submodule is recorded in both repositories.

before() {
  git init --quiet ../library
  (cd ../library && touch file && commit_all one)
  git init --quiet
  quietly git -c protocol.file.allow=always submodule add ../library
  commit_all one
}

work() {
  (cd library && echo two >file && commit_all two)
  commit_all two
}

after() {
  git status --short
  git submodule foreach --quiet git log --format=%s
}
