# shellcheck shell=bash
# Programs that read their settings from /etc behave as on the host.

work() {
  bash --login -c 'node --print 1'
  ssh -G -T example.test | grep '^user '
  getent services ssh
  date --date @0 +%z
  fc-match --format '%{family}\n' sans
  tmux -S ~/tmux new-session -d 'sleep 60' \; list-windows -F '#{window_index}' \; kill-server
  script --quiet --command 'test -t 0 && echo terminal' /dev/null
  flock /run/lock/vmtool-recipe-"$UID" echo locked
  dbus-run-session -- echo bus
  dpkg --search /usr/bin/make
}
