# shellcheck shell=bash
# An install runs Husky's installer, which writes the hooks again. Both sides' commits still run them.

before() {
  git init --quiet
  echo node_modules >.gitignore
  echo '{"scripts": {"prepare": "husky"}}' >package.json
  cp -r "$(dirname "$(realpath "$(command -v husky)")")" ../package
  tar -czf husky.tgz -C .. package
  quietly pnpm add --save-dev ./husky.tgz
  quietly pnpm run prepare
  echo '! grep -l TODO notes' >.husky/pre-commit
  echo finished >notes
  commit_all one
}

work() {
  rm -r node_modules
  quietly pnpm install
  echo TODO >notes
  commit_all refused || echo refused
  echo "done" >notes
  commit_all two
  git status --short
}

after() {
  ls .husky/_
  echo TODO >notes
  commit_all refused || echo refused
  echo again >notes
  commit_all three
  git log --format=%s
}
