//! Checks that the guest runs the program that a page holds now, and not one that it held before.

use vmtool_tests::shared_vm;

/// Makes programs that differ only in their exit codes. In each round it runs them, and drops them from the page cache.
const SCRIPT: &str = r#"
import os, random, struct
random.seed(1)
files = {}
for code in range(1, 17):
    header = b"\x7fELF\2\1\1" + bytes(9) + struct.pack("<HHIQQQIHHHHHH", 2, 62, 1, 0x400078, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    segment = struct.pack("<IIQQQQQQ", 1, 5, 0, 0x400000, 0x400000, 132, 132, 4096)
    # mov edi, code; mov eax, 60; syscall
    with open(f"exit{code}", "wb") as file:
        file.write(header + segment + b"\xbf" + struct.pack("<I", code) + b"\xb8\x3c\0\0\0\x0f\x05")
    os.chmod(file.name, 0o755)
    files[code] = os.open(file.name, os.O_RDONLY)
wrong = 0
for _ in range(4):
    order = random.sample(list(files), len(files))
    for code in order:
        os.posix_fadvise(files[code], 0, 0, os.POSIX_FADV_DONTNEED)
    for code in order:
        os.pread(files[code], 1, 0)
    for code in order:
        status = os.waitpid(os.posix_spawn(f"./exit{code}", ["exit"], {}), 0)[1]
        wrong += os.waitstatus_to_exitcode(status) != code
print(wrong)
"#;

#[test]
fn a_program_that_is_read_into_the_page_of_another_runs_its_own_code() {
    let (project, mut session) = shared_vm();
    project.write("run.py", SCRIPT);
    assert_eq!(session.allowed("python3 -IS run.py").trim(), "0");
}
