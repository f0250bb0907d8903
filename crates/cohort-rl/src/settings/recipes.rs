//! The recipes that are compiled into the binary.

use serde_json::Value;

use crate::support::error::{Error, Result};

pub struct Recipe {
    pub name: &'static str,
    pub yaml: &'static str,
}

macro_rules! recipes {
    ($($name:literal),* $(,)?) => {
        &[$(Recipe { name: $name, yaml: include_str!(concat!("../../recipes/", $name, ".yaml")) }),*]
    };
}

pub static RECIPES: &[Recipe] = recipes![
    "quickstart",
    "agent_quickstart",
    "extraction",
    "countdown_base",
    "countdown",
    "gsm8k",
    "math",
    "amc12",
    "mc-grpo-gsm8k-qwen3-1.7b",
    "mc-grpo-gsm8k-qwen2.5-1.5b",
    "mc-grpo-gsm8k-llama3.2-3b",
    "mc-grpo-math-qwen2.5-math-1.5b",
    "mc-grpo-math-qwen3-4b",
    "mc-grpo-math-qwen2.5-7b",
    "mc-grpo-math-llama3.2-3b",
    "cppo-gsm8k",
    "cppo-math",
    "rec-gsm8k",
    "raft-math",
    "raft-pp-math",
    "reinforce-rej-math",
    "alfworld",
    "marti_gsm8k",
    "marti_math500",
    "marti_amc12",
];

impl Recipe {
    pub fn named(name: &str) -> Result<&'static Self> {
        RECIPES.iter().find(|recipe| recipe.name == name).ok_or_else(|| {
            let hint = cohort_spelling::hint(name, RECIPES.iter().map(|recipe| recipe.name));
            let hint = hint.map_or_else(String::new, |hint| hint + " ");
            Error::input(format!(
                "there is no recipe `{name}`; {hint}`cohort recipes` lists the built-in ones"
            ))
        })
    }

    /// What a recipe said of `key` in an earlier release, if that was another value.
    pub fn former_value(name: &str, key: &str) -> Option<Value> {
        match (name, key) {
            ("quickstart", "steps") => Some(20.into()),
            ("quickstart", "rollout.prompts") => Some(8.into()),
            _ => None,
        }
    }

    /// The comment on its first line.
    pub fn summary(&self) -> &str {
        self.yaml.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}
