# shellcheck shell=bash
# Links between the packages of a monorepo work on both sides.

before() {
  mkdir -p packages/{lib,app}
  echo '{"private": true, "workspaces": ["packages/*"]}' >package.json
  echo '{"name": "lib", "version": "1.0.0"}' >packages/lib/package.json
  echo 'console.log("lib")' >packages/lib/index.js
  echo '{"name": "app", "dependencies": {"lib": "1"}, "scripts": {"start": "node -r lib -e 0 && one"}}' >packages/app/package.json
}

work() {
  quietly npm install --workspace app one
  npm start --silent --workspace app
}

after() {
  npm start --silent --workspace app
}
