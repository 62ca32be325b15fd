# shellcheck shell=bash
# A new virtual environment is filled from the host's cache.

before() {
  make_python_project
  quietly uv add one
  rm -r .venv
  go_offline
}

work() {
  quietly uv sync --frozen
  uv run --offline one
}

after() {
  # shellcheck source=/dev/null
  source .venv/bin/activate
  one
  app
}
