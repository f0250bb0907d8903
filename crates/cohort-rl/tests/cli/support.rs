//! Runs the real binary in a scratch folder.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// The folder of a tiny random model, such as `llama`.
pub fn model(family: &str) -> String {
    format!("{}/../../fixtures/models/{family}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs `cohort ARGS` in an empty folder.
pub fn cohort(args: &[&str]) -> Output {
    Scratch::new().run(args)
}

/// A working directory that is removed when the test ends.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The lines of a JSON Lines file.
    pub fn lines(&self, name: &str) -> Vec<Value> {
        parse_lines(str::from_utf8(&self.read(name)).unwrap())
    }

    /// The binary, started here, with an empty hub cache, the hub switched off and no GPU in sight.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cohort"));
        command.args(args).current_dir(self.0.path());
        command
            .env("HF_HOME", self.path("hub-home"))
            .env("HF_HUB_OFFLINE", "1")
            .env("CUDA_VISIBLE_DEVICES", "");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        self.pipe(args, "")
    }

    /// Runs with `input` on standard input.
    pub fn pipe(&self, args: &[&str], input: impl AsRef<[u8]>) -> Output {
        Output::of(&mut self.command(args), input.as_ref())
    }
}

pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            // A command that refuses its input may exit before it has read all of it.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output().unwrap()
        });
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0, &[])
    }

    /// Asserts exit status 2, and that the message has each of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) -> Self {
        self.exits(2, words)
    }

    /// Asserts the exit status, and that standard error has each of `words`.
    #[track_caller]
    pub fn exits(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in:\n{}", self.stderr);
        }
        self
    }

    /// Standard output as JSON Lines.
    pub fn lines(&self) -> Vec<Value> {
        parse_lines(&self.stdout)
    }
}

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}
