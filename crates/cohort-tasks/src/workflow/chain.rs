//! Roles that speak once each, in order. Each starts a fresh conversation, and may quote those before it.

use std::sync::Arc;

use cohort_verify::Reply;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Job, Player};
use crate::child::Attempt;
use crate::episode::{Ending, Prompt, Role, Task, Turn};
use crate::error::{Error, Result};
use crate::policy::{Question, Session};
use crate::text::{Framing, PromptTemplate};

#[derive(Clone, Debug)]
pub struct Chain(Arc<[Link]>);

#[derive(Debug)]
struct Link {
    role: Role,
    system: Option<PromptTemplate>,
    prompt: PromptTemplate,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with a name and a prompt")]
struct Declared {
    name: String,
    prompt: String,
    system: Option<String>,
}

impl Chain {
    /// Reads the `workflow.roles` setting.
    pub fn parse(roles: &Value) -> Result<Self> {
        let declared = Vec::<Declared>::deserialize(roles)
            .map_err(|cause| Error::input(format!("it must be a list of roles: {cause}")))?;
        if declared.is_empty() {
            return Err(Error::input("it needs at least one role"));
        }
        let mut links: Vec<Link> = Vec::new();
        for Declared { name, prompt, system } in declared {
            let is_word = name.starts_with(char::is_alphabetic)
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !is_word || name == "prompt" || links.iter().any(|link| link.role.0 == name) {
                return Err(Error::input(format!(
                    "`{name}` cannot name a role: later prompts quote a role by its name, so that is one word \
                     of letters, digits and underscores, is used once, and is not `prompt`"
                )));
            }
            let template =
                |part, source: &str| PromptTemplate::new(&format!("the {part} of the role `{name}`"), source);
            let prompt = template("prompt", &prompt)?;
            let system = system.map(|text| template("system", &text)).transpose()?;
            links.push(Link { role: Role(name), system, prompt });
        }
        Ok(Self(links.into()))
    }

    pub fn roles(&self) -> usize {
        self.0.len()
    }
}

/// The task's columns. Of a prompt that is a conversation, `prompt` is the text of all its messages.
fn values_of(task: &Task) -> Map<String, Value> {
    let mut values = task.briefing();
    if let Prompt::Messages(messages) = &task.prompt {
        let texts: Vec<&str> = messages.iter().map(|message| message.content.as_str()).collect();
        values.insert("prompt".to_owned(), texts.join("\n\n").into());
    }
    values
}

fn add_reply(values: &mut Map<String, Value>, role: &Role, reply: Reply) {
    let answer = if reply.thinking.is_some() { reply.answer.trim_start() } else { &reply.answer };
    values.insert(role.0.clone(), answer.into());
    values.entry(format!("{}_thinking", role.0)).or_insert(reply.thinking.unwrap_or_default().trim().into());
}

impl Player for Chain {
    fn play(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        _: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)> {
        let mut values = values_of(job.task);
        for Link { role, system, prompt } in self.0.iter() {
            let render =
                |template: &PromptTemplate| template.render(&values).map_err(|error| error.to_string());
            let framing =
                Framing { system_prompt: system.as_ref().map(render).transpose()?, ..Framing::default() };
            if system.is_some() && !session.is_chat() {
                session.note(
                    "without the chat template, a role's `system` text goes before its prompt as it is",
                );
            }
            let question = Question { role: role.clone(), framing, ..Question::default() };
            let reply = Reply::read(&session.ask_with(&Prompt::Text(render(prompt)?), question)?);
            if reply.thinking.is_some() {
                session.note("{{ ROLE }} quotes a reply without its thinking, which is {{ ROLE_thinking }}");
            }
            add_reply(&mut values, role, reply);
        }
        Ok((session.take_turns(), Ending::default()))
    }

    /// Only for names that nothing defines: any other fault may be due to the replies being made up.
    fn check(&mut self, example: &Task) -> Attempt<()> {
        let mut values = values_of(example);
        for link in self.0.iter() {
            for template in link
                .system
                .iter()
                .chain([&link.prompt])
                .filter(|template| template.missing(&values).is_some())
            {
                template.render(&values).map_err(|error| error.to_string())?;
            }
            add_reply(&mut values, &link.role, Reply::read("1"));
        }
        Ok(())
    }
}
