# shellcheck shell=bash
# The distribution's own way to start a database works.

work() {
  local versions=(/usr/lib/postgresql/*)
  quietly sudo pg_createcluster "${versions[-1]##*/}" main -- --no-sync
  quietly sudo service postgresql start
  sudo -u postgres createuser --superuser "$USER"
  createdb app
  psql --tuples-only --no-align app --command 'select 42'
}

expected() {
  echo 42
}
