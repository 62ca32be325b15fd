//! Debuggers work in the guest, and cannot hang it.

mod slow {
    use vmtool_tests::{setting, shared_vm};

    const PROGRAM: &str = "int watched;\nint main(void) {\n  watched = 7;\n  return 0;\n}\n";
    /// To leave the breakpoint, gdb single-steps the very instruction that writes the variable.
    const WATCH: &str = "-q -batch -ex 'break main' -ex run -ex 'watch watched' -ex continue ./program";

    #[test]
    fn a_watchpoint_on_a_stepped_instruction_is_reported() {
        let (project, mut session) = shared_vm();
        project.write("program.c", PROGRAM);
        project.host("cc -g -static -o program program.c");
        for options in ["", "-nx"] {
            let output = session.allowed(&format!("gdb {options} {WATCH}"));
            assert!(output.contains("New value = 7"), "{output}");
        }
        if setting("VMTOOL_TEST_BACKEND") == "qemu" {
            let insisting = session.sh(&format!("gdb -ex 'set can-use-hw-watchpoints 1' {WATCH} 2>&1 || true"));
            assert!(insisting.contains("No space left on device"), "{insisting}");
        }
    }
}
