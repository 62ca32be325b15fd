//! The `vmtool` binary.

fn main() -> std::process::ExitCode {
    vmtool::main()
}
