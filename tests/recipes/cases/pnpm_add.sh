# shellcheck shell=bash
# Each side adds a package in turn, and no store appears in the project.

before() {
  echo '{}' >package.json
  quietly pnpm add one
  cp ../registry/npm/two-1.0.0.tgz .
}

work() {
  quietly pnpm add ./two-1.0.0.tgz
  pnpm exec two
  ls -A
}

after() {
  pnpm exec two
  quietly pnpm remove one
  quietly pnpm add one
  pnpm exec one
}
