# shellcheck shell=bash
# A database that the guest has made in the project opens on the host.

before() {
  ln -s /usr/lib/postgresql/*/bin postgresql
}

work() {
  quietly postgresql/initdb --no-sync --pgdata data
  quietly postgresql/pg_ctl start --pgdata data --timeout 600 --options "-k $HOME -c listen_addresses="
  psql --host ~ --dbname postgres --command 'create table t as select 42 as answer'
  quietly postgresql/pg_ctl stop --pgdata data --timeout 600
}

after() {
  quietly postgresql/pg_ctl start --pgdata data --options "-k $HOME -c listen_addresses="
  psql --host ~ --dbname postgres --command 'table t'
  quietly postgresql/pg_ctl stop --pgdata data
}
