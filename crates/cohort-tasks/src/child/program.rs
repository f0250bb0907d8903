//! The user's code as a setting names it: Python in a file, or a command.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::limits::shortage;
use super::python::Home;
use super::{Attempt, Child, PythonName, Setback};
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum Program {
    Python(PythonName),
    /// Never empty.
    Command(Vec<String>),
}

/// A command's words, from a list of them or from a line that is split as a shell would.
pub(crate) fn command_words(command: &Value) -> Result<Vec<String>> {
    let word = |word: &Value| word.as_str().map_or_else(|| word.to_string(), str::to_owned);
    let words = match command {
        Value::Array(words) => words.iter().map(word).collect(),
        line => shlex::split(&word(line))
            .ok_or_else(|| Error::input(format!("the command {line} has a quote that is never closed")))?,
    };
    if words.is_empty() { Err(Error::input("the command is empty")) } else { Ok(words) }
}

pub(crate) fn spawn_command(words: &[String], variables: &[(&str, &str)]) -> Attempt<Child> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PYTHONUNBUFFERED", "1").envs(variables.iter().copied());
    Child::spawn(command).map_err(|cause| {
        let is_python = words[0].ends_with(".py");
        let hint = match cause.kind() {
            ErrorKind::PermissionDenied if is_python => {
                "; name a function in it as file.py:function. To run it as a command, make it executable, or name \
                 its interpreter"
            }
            ErrorKind::PermissionDenied => "; make it executable, or name its interpreter",
            ErrorKind::NotFound if Path::new(&words[0]).is_file() && words[0].contains('/') => {
                "; the file is there, so check the interpreter that its first line names"
            }
            ErrorKind::NotFound => "; Cohort took the setting for a command. Python code is named as file.py:function",
            _ => "",
        };
        cannot_run(&words[0], &cause, hint)
    })
}

/// `hint` is for the case that the program is at fault, and not a limit of the system.
pub(super) fn cannot_run(program: &str, cause: &io::Error, hint: &str) -> Setback {
    match shortage(cause) {
        Some(limit) => Setback::Shortage(limit),
        None => format!("cannot run `{program}`: {cause}{hint}").into(),
    }
}

impl Program {
    /// As a setting, text or a list of words, with a full path for each file that it names and `folder` has.
    pub fn anchored(&self, folder: &Path) -> Value {
        let anchor = |path: &Path| {
            let inside = folder.join(path.strip_prefix(".").unwrap_or(path));
            if inside.is_file() { inside } else { path.to_owned() }.display().to_string()
        };
        match self {
            Self::Python(PythonName { home: Home::File(file), name }) => {
                format!("{}:{name}", anchor(file)).into()
            }
            Self::Python(other) => other.to_string().into(),
            Self::Command(words) => {
                // A bare first word is a program on PATH, whatever lies in the folder.
                let words = words.iter().enumerate().map(|(index, word)| {
                    if index > 0 || word.contains('/') { anchor(Path::new(word)) } else { word.clone() }
                });
                words.collect()
            }
        }
    }
}
