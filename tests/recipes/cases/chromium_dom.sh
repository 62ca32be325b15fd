# shellcheck shell=bash
# The browser starts, with its own sandbox.

work() {
  chromium --headless --disable-gpu --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom 'data:text/html,<p>ok'
}

expected() {
  echo '<html><head></head><body><p>ok</p></body></html>'
}
