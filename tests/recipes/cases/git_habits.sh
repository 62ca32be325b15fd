# shellcheck shell=bash
# The user's aliases and defaults apply.

before() {
  git config --global alias.subjects 'log --format=%s'
  git config --global push.autoSetupRemote true
  git config --global pull.rebase true
  git init --quiet
  git init --quiet --bare .git/origin
  git remote add origin .git/origin
  echo one >file
  commit_all one
}

work() {
  git switch --quiet --create topic
  echo two >>file
  commit_all two
  quietly git push
  git subjects
  git config pull.rebase
}

after() {
  git status --short --branch
}
