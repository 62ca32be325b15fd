# shellcheck shell=bash
# A new checkout of a monorepo is installed from the host's store.

before() {
  mkdir -p apps/web
  echo '{"private": true}' >package.json
  echo 'packages: ["apps/*"]' >pnpm-workspace.yaml
  echo '{"name": "web", "scripts": {"test": "one"}}' >apps/web/package.json
  quietly pnpm add --filter web one
  rm -r node_modules apps/web/node_modules
  go_offline
}

work() {
  quietly pnpm install --frozen-lockfile
  pnpm --silent --filter web test
}

after() {
  quietly pnpm install --offline
  pnpm --silent --filter web test
}
