//! Python code in a child process, behind a shim that is compiled into the binary.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::program::cannot_run;
use super::{Attempt, Child, Setback};

/// Makes modules of the first two arguments, and runs the third.
const BOOTSTRAP: &str = "import sys
for name in 'cohort_child', 'cohort_text':
    module = sys.modules[name] = type(sys)(name)
    module.SOURCE = sys.argv.pop(1)
    exec(module.SOURCE, vars(module))
exec(sys.argv.pop(1))";
const MODULES: [&str; 2] = [include_str!("cohort_child.py"), include_str!("cohort_text.py")];

/// `file.py:name`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PythonName {
    pub file: PathBuf,
    pub name: String,
}

impl PythonName {
    pub fn parse(text: &str) -> Option<Self> {
        let (file, name) = text.rsplit_once(':')?;
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        (file.ends_with(".py") && is_name).then(|| Self { file: file.into(), name: name.to_owned() })
    }

    /// Runs `shim` with the file and the name as its arguments.
    pub fn spawn(&self, interpreter: Option<&Path>, shim: &str) -> Attempt<Child> {
        if !self.file.is_file() {
            return Err(format!("there is no file {}", self.file.display()).into());
        }
        python(interpreter, shim, &[self.file.as_ref(), self.name.as_ref()])
    }
}

/// Runs `shim`, which may import `cohort_child` and `cohort_text`. With no `interpreter`, the one on PATH does.
pub(crate) fn python(interpreter: Option<&Path>, shim: &str, arguments: &[&OsStr]) -> Attempt<Child> {
    let spawn = |python: &Path| {
        let mut command = Command::new(python);
        command.args(["-u", "-B", "-c", BOOTSTRAP]).args(MODULES).arg(shim).args(arguments);
        // Otherwise each process would walk a set of strings in an order of its own.
        command.env("PYTHONHASHSEED", "0");
        Child::spawn(command).map_err(|cause| {
            cannot_run(&python.to_string_lossy(), &cause, "; name an interpreter with python=PATH")
        })
    };
    match interpreter {
        Some(python) => spawn(python),
        None => match spawn(Path::new("python3")) {
            Err(Setback::Other(_)) => spawn(Path::new("python")),
            outcome => outcome,
        },
    }
}
