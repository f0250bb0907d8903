//! Python code, behind a shim that is compiled into the binary.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::program::cannot_run;
use super::{Attempt, Child, Setback, caller};

/// Makes modules of the first two arguments, and runs the third.
const BOOTSTRAP: &str = "import sys
sources = [sys.argv.pop(1) for _ in range(3)]
for name in 'cohort_child', 'cohort_text':
    module = sys.modules[name] = type(sys)(name)
    module.SOURCE = sources.pop(0)
    exec(module.SOURCE, vars(module))
exec(sources.pop())";
const MODULES: [&str; 2] = [include_str!("cohort_child.py"), include_str!("cohort_text.py")];

/// What a dotted word ends in if it is a file to run, and no function in a module.
const SCRIPT_EXTENSIONS: [&str; 12] =
    ["bash", "bin", "exe", "jl", "js", "mjs", "php", "pl", "py", "rb", "sh", "ts"];

/// `file.py:name`, `package.module.name`, or `caller:name`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PythonName {
    pub home: Home,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Home {
    File(PathBuf),
    /// Found as `import` finds it, and first in the current folder.
    Module(String),
    /// The Python program that started this one, and which holds a callable under that name.
    Caller,
}

impl PythonName {
    pub fn parse(text: &str) -> Option<Self> {
        let Some((home, name)) = text.rsplit_once(':') else { return Self::parse_dotted(text) };
        let home = match home {
            "caller" => Home::Caller,
            file if file.ends_with(".py") => Home::File(file.into()),
            _ => return None,
        };
        is_identifier(name).then(|| Self { home, name: name.to_owned() })
    }

    fn parse_dotted(text: &str) -> Option<Self> {
        let (module, name) = text.rsplit_once('.')?;
        let is_script = SCRIPT_EXTENSIONS.contains(&name) || module.ends_with(".py");
        (text.split('.').all(is_identifier) && !is_script)
            .then(|| Self { home: Home::Module(module.to_owned()), name: name.to_owned() })
    }
}

fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| !c.is_ascii_digit()) && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl fmt::Display for PythonName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.home {
            Home::File(file) => write!(f, "{}:{}", file.display(), self.name),
            Home::Module(module) => write!(f, "{module}.{}", self.name),
            Home::Caller => write!(f, "caller:{}", self.name),
        }
    }
}

/// Runs `shim`, which may import `cohort_child` and `cohort_text`, where it can load all of `code`.
pub(crate) fn python(interpreter: Option<&Path>, shim: &str, code: &[PythonName]) -> Attempt<Child> {
    if code.iter().any(|code| code.home == Home::Caller) {
        return in_caller(shim, code);
    }
    let mut arguments: Vec<&OsStr> = Vec::new();
    for code in code {
        let home = match &code.home {
            Home::File(file) if file.is_file() => file.as_os_str(),
            Home::File(file) => return Err(format!("there is no file {}", file.display()).into()),
            Home::Module(module) => module.as_ref(),
            Home::Caller => continue,
        };
        arguments.extend([home, code.name.as_ref()]);
    }
    in_new_process(interpreter, shim, &arguments)
}

fn in_caller(shim: &str, code: &[PythonName]) -> Attempt<Child> {
    if let Some(other) = code.iter().find(|code| code.home != Home::Caller) {
        return Err(
            format!("{other} is listed with callables; import it, and list the function itself").into()
        );
    }
    let names: Vec<&str> = code.iter().map(|code| code.name.as_str()).collect();
    let [cohort_child, cohort_text] = MODULES;
    let greeting =
        json!({"shim": shim, "names": names, "cohort_child": cohort_child, "cohort_text": cohort_text});
    let connection = caller::connect(&greeting).ok_or(
        "it is a callable of the Python program that started the run. Go on from that program, or name it as \
         file.py:name",
    )?;
    let child = connection.and_then(Child::connected);
    child.map_err(|cause| format!("the Python program that holds it cannot be reached: {cause}").into())
}

/// With no `interpreter`, the one on PATH runs it.
fn in_new_process(interpreter: Option<&Path>, shim: &str, arguments: &[&OsStr]) -> Attempt<Child> {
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
