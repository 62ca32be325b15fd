# shellcheck shell=bash
# Adding a package leaves the host's editable install working.

before() {
  make_python_project
  quietly uv venv
  quietly uv pip install --editable .
}

work() {
  quietly uv add one
  uv run app
}

after() {
  .venv/bin/app
  .venv/bin/one
}
