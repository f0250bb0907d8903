//! What every part of the program uses: errors, the terminal, signals, random keys and JSON Lines.

pub mod caller;
pub mod checksum;
pub mod console;
pub mod error;
pub mod figures;
pub mod interrupt;
pub mod jsonl;
pub mod launcher;
pub mod progress;
pub mod random;
