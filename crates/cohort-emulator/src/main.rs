//! `cohort-emulator PROGRAM ARGUMENT...` runs a program on the emulated GPU.

use std::env;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let mut words = env::args_os().skip(1);
    let Some(program) = words.next() else {
        eprintln!("usage: cohort-emulator PROGRAM ARGUMENT...");
        return ExitCode::from(2);
    };
    // Cargo's `target/tmp`, where the tests keep the same libraries and their kernels.
    let binary = env::current_exe().unwrap();
    let scratch = binary.ancestors().nth(2).unwrap().join("tmp");
    let mut command = Command::new(program);
    let status = cohort_emulator::surround(&mut command, scratch.to_str().unwrap()).args(words).status();
    ExitCode::from(status.expect("the program starts").code().unwrap_or(1) as u8)
}
