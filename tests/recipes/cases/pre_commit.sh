# shellcheck shell=bash
# A hook runs from the host's cache, although the guest cannot see the repository that it came from.

before() {
  git init --quiet ../hooks
  printf '#!/bin/sh\n! grep -l TODO "$@"\n' >../hooks/check
  chmod +x ../hooks/check
  echo '[{id: check, name: check, entry: check, language: script}]' >../hooks/.pre-commit-hooks.yaml
  (cd ../hooks && commit_all hooks && git tag v1)
  git init --quiet
  echo "repos: [{repo: $(realpath ../hooks), rev: v1, hooks: [{id: check}]}]" >.pre-commit-config.yaml
  quietly pre-commit install --install-hooks
  commit_all one
}

work() {
  echo TODO >notes
  commit_all refused || echo refused
  echo finished >notes
  commit_all two
}

after() {
  git log --format=%s
  quietly pre-commit run --all-files
}
