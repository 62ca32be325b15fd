# shellcheck shell=bash
# A pool of processes needs semaphores in /dev/shm, and tests leave usable bytecode.

before() {
  cat >test_pool.py <<'END'
import getpass, mimetypes, multiprocessing, unittest, zoneinfo
class Pool(unittest.TestCase):
    def test_map(self):
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]), getpass.getuser(), mimetypes.guess_type("a.svg"), zoneinfo.ZoneInfo("Asia/Tokyo"))
END
}

work() {
  python3 -m unittest
}

after() {
  python3 -m unittest
}
