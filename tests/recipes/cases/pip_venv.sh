# shellcheck shell=bash
# A virtual environment that the guest makes works on the host.

before() {
  echo one >requirements.txt
}

work() {
  python3 -m venv .venv
  quietly .venv/bin/pip install --requirement requirements.txt
  .venv/bin/one
}

after() {
  quietly .venv/bin/pip install two
  .venv/bin/one
  .venv/bin/two
}
