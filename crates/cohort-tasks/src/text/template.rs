//! A prompt written by the user, with places for values. The values themselves are never read as Jinja.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::{Map, Value};

use super::jinja;
use crate::error::{Error, Result, listing};

#[derive(Clone, Debug)]
pub(crate) struct PromptTemplate {
    /// How messages refer to it.
    name: String,
    environment: Environment<'static>,
    /// The values that it names, sorted.
    pub variables: Vec<String>,
}

impl PromptTemplate {
    pub fn new(name: &str, source: &str) -> Result<Self> {
        let mut environment = jinja::environment();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        environment.set_formatter(|out, state, value| {
            if value.is_none() { Ok(()) } else { jinja::write_value(out, state, value) }
        });
        let invalid = |cause: minijinja::Error| {
            Error::input(match cause.kind() {
                ErrorKind::SyntaxError => format!(
                    "{name} is not valid Jinja: {cause}. One common cause: a column `Country Name` must be written \
                     {{{{ country_name }}}}"
                ),
                _ => format!("{name} cannot be used: {cause}"),
            })
        };
        let mut variables =
            Vec::from_iter(jinja::add_template(&mut environment, name, source.to_owned()).map_err(invalid)?);
        variables.sort();
        Ok(Self { name: name.to_owned(), environment, variables })
    }

    pub fn uses_prompt(&self) -> bool {
        self.variables.iter().any(|name| name == "prompt")
    }

    /// A name that it uses and `values` lacks.
    pub fn missing(&self, values: &Map<String, Value>) -> Option<&String> {
        self.variables.iter().find(|name| !values.contains_key(*name))
    }

    pub fn render(&self, values: &Map<String, Value>) -> Result<String> {
        let rendered =
            self.environment.get_template(&self.name).and_then(|template| template.render(Serde(values)));
        rendered.map_err(|cause| {
            Error::input(match self.missing(values) {
                Some(name) if cause.kind() == ErrorKind::UndefinedError => {
                    format!(
                        "{} uses `{name}`, but the row's columns are {}",
                        self.name,
                        listing(values.keys())
                    )
                }
                _ => format!("{} failed: {}", self.name, jinja::explain(&cause)),
            })
        })
    }
}
