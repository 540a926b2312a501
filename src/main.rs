//! The `moorline` binary.

fn main() -> std::process::ExitCode {
    moorline::main()
}
