# shellcheck shell=bash
# The functions that `vmtool self-test` calls in the guest. Those that measure print microseconds.

# Arguments: a number of files. Makes an archive of files of about 4 KB, 15 to a folder, of which one holds "needle".
make_archive() {
  local index folder text
  text=$(seq -f 'static int value_%g = 1;' 160)
  for ((index = 0; index < $1; index++)); do
    folder=/tmp/small/part$((index / 150))/unit$((index / 15 % 10))
    [[ -d $folder ]] || mkdir -p "$folder"
    echo "$text" >"$folder/$index.c"
  done
  echo needle >>/tmp/small/part0/unit0/0.c
  tar -cf /tmp/small.tar -C /tmp small
}

untar() { tar -xf /tmp/small.tar --no-same-owner --no-same-permissions; }
search() { [[ $(grep -rl needle small) == */0.c ]]; }
delete() { rm -r small; }

timed() {
  local start=${EPOCHREALTIME/./}
  "$@"
  echo $((${EPOCHREALTIME/./} - start))
}

# Times one `stat`, on average over as many as it can make while the process $1 lives, and at most $2. Each name is new, so
# the guest has to ask the file server.
time_stats() {
  local start=${EPOCHREALTIME/./} count=0
  while [[ ! -e missing-$start-$count ]] && ((++count < $2)) && kill -0 "$1"; do :; done 2>/dev/null
  echo $(((${EPOCHREALTIME/./} - start) / count))
}

stat_alone() { time_stats $$ 1000; }

stat_beside_fsync() {
  : >big
  # The writer has written everything when the clock starts. It syncs when its input ends.
  exec 3> >(exec dd of=big bs=1M iflag=fullblock conv=fsync status=none)
  dd if=/dev/zero bs=1M count=64 status=none >&3
  until (($(stat -c %s big) == 64 << 20)); do sleep 0.01; done
  exec 3>&-
  time_stats $! 1000000
  wait $!
  rm big
}
