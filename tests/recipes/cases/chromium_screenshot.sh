# shellcheck shell=bash
# The browser takes a picture of a dev server, which the host can open.

before() {
  echo '<h1>ok</h1>' >index.html
}

work() {
  python3 -m http.server 8000 >&2 &
  wait_for_server http://app.localhost:8000/
  quietly chromium --headless --disable-gpu --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE app.localhost' \
    --window-size=320,200 --screenshot=page.png http://app.localhost:8000/
  kill %1
}

after() {
  head --bytes 4 page.png | tail --bytes 3
}

expected() {
  printf PNG
}
