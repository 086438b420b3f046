//! The agent's executable. The `dsec-guest` crate links it statically and embeds it.

fn main() -> std::process::ExitCode {
    dsec_agent::main()
}
