# shellcheck shell=bash
# A database in WAL mode passes from side to side.

before() {
  quietly sqlite3 app.db 'pragma journal_mode = wal; create table t(a); insert into t values (1)'
}

work() {
  sqlite3 app.db 'insert into t values (2); select sum(a) from t'
}

after() {
  sqlite3 app.db 'pragma integrity_check; select sum(a) from t'
}
