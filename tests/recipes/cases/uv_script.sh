# shellcheck shell=bash
# A lone script with inline dependencies runs offline once it has run on the host.

before() {
  printf '# /// script\n# dependencies = ["one"]\n# ///\nimport one\none.main()\n' >report.py
  quietly uv run report.py
  go_offline
}

work() {
  uv run --offline report.py
}
