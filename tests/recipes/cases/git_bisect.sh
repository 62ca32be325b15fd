# shellcheck shell=bash
# A bisection, a stash and a rebase leave a repository that the host can use.

before() {
  git init --quiet
  for number in 1 2 3 4 5; do
    echo "$number" >number
    commit_all "$number"
  done
  echo unsaved >>number
}

work() {
  quietly git stash
  quietly git bisect start HEAD HEAD~4
  quietly git bisect run grep '[12]' number
  git log -1 --format=%s refs/bisect/bad
  quietly git bisect reset
  GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' quietly git rebase --interactive HEAD~3
  quietly git stash pop
}

after() {
  git fsck --no-dangling
  git log --format=%s
  git status --short
}
