//! Tools that are plain Python functions, or the methods of an environment. The model calls them until it answers.

mod play;
mod toolbox;

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::child::{Attempt, Program, PythonName, Workers};
use crate::error::{Error, Result, excerpt};
pub(super) use play::ToolPlayer;
pub(super) use toolbox::Toolbox;

/// Never empty.
#[derive(Clone, Debug)]
pub struct ToolsSpec(Vec<PythonName>);

impl ToolsSpec {
    /// `file.py:name`, or a list of them.
    pub fn parse(setting: &Value) -> Result<Self> {
        let entries = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
        if entries.is_empty() {
            return Err(Error::input("it needs at least one tool; workflow=single plays without any"));
        }
        let name = |entry: &Value| {
            // Without brackets, a list would pass for one file with a strange name.
            let text = entry.as_str().filter(|text| text.matches(".py:").count() < 2);
            text.and_then(PythonName::parse).ok_or_else(|| {
                Error::input(format!(
                    "{} is no tool. Give `file.py:function` or `file.py:Class`, or a list of them in brackets",
                    excerpt(&entry.to_string())
                ))
            })
        };
        entries.iter().map(name).collect::<Result<_>>().map(Self)
    }

    /// The setting as a list, with a full path for each file that `folder` has.
    pub fn anchored(&self, folder: &Path) -> Value {
        self.0.iter().map(|entry| Program::Python(entry.clone()).anchored(folder)).collect()
    }

    pub(super) fn open(&self, workers: Arc<Workers>) -> Attempt<Toolbox> {
        Toolbox::open(self.0.clone(), workers)
    }
}
