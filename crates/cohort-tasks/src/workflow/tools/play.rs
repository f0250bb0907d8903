//! One episode with tools. Each turn's prompt is the turn before, id for id, and then the results of its calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use cohort_verify::{CallSyntax, Reply, ReplyReader, TOOL_CALL};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::toolbox::{Loan, Offer, Toolbox};
use crate::child::{Attempt, Setback, show};
use crate::episode::{Ending, Finish, Message, Prompt, Task, ToolUse, Turn};
use crate::policy::{Incoming, Question, Session};
use crate::text::{Framing, Transcript, give_declared_types};
use crate::workflow::{Job, Player, WorkflowOptions};

const NO_PROMPT: &str =
    "the task has no prompt; give data.train, and name its prompt's column with data.prompt";
const NOTHING_ASKED: &str = "the task has no prompt, and no environment's `reset` has returned one";
/// In the form of the shim's errors.
const MALFORMED_JSON: &str =
    r#"{'error': 'The call cannot be read. It must be one JSON object with "name" and "arguments".'}"#;
const MALFORMED_XML: &str = "{'error': 'The call cannot be read. It must be <function=NAME>, then \
                             <parameter=NAME>VALUE</parameter> for each argument, then </function>.'}";

#[derive(Clone)]
pub(in crate::workflow) struct ToolPlayer {
    toolbox: Arc<Toolbox>,
    max_turns: usize,
    max_tokens: usize,
    warning: Arc<Once>,
}

#[derive(Deserialize)]
struct ToolResult {
    content: String,
    has_failed: bool,
    /// With its traceback, if the tool's own code raised it.
    exception: Option<String>,
}

/// What an environment has to say when its episode begins.
#[derive(Deserialize)]
struct Start {
    observation: String,
    offer: Offer,
}

/// What an environment has to say when its episode is over.
#[derive(Deserialize)]
struct Conclusion {
    reward: Option<f64>,
    attributes: Map<String, Value>,
}

/// An episode in progress.
struct Conversation<'a> {
    player: &'a ToolPlayer,
    session: &'a Arc<Session>,
    stop: &'a dyn Fn() -> bool,
    /// The process that holds its environment.
    environment: Option<Loan<'a>>,
    offer: Offer,
    record: ToolUse,
}

impl ToolPlayer {
    pub fn new(toolbox: Arc<Toolbox>, options: &WorkflowOptions) -> Self {
        Self {
            toolbox,
            max_turns: options.max_turns,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            warning: Arc::new(Once::new()),
        }
    }

    /// Unlike `workflow.max_tokens`, this limit holds without anybody having set it.
    fn warn_of_long_conversation(&self, longest: usize) {
        self.warning.call_once(|| {
            show(&format!(
                "warning: the tools' results would make a conversation longer than {longest} tokens, so such an \
                 episode ends without them. Return less, or raise rollout.max_prompt_tokens"
            ));
        });
    }
}

impl Player for ToolPlayer {
    fn play(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)> {
        let environment = self.toolbox.has_environment().then(|| self.toolbox.borrow(stop)).transpose()?;
        let offer = self.toolbox.offer.clone();
        let mut conversation =
            Conversation { player: self, session, stop, environment, offer, record: ToolUse::default() };
        conversation.open(job)?;
        conversation.take_turns()?;
        Ok((session.take_turns(), conversation.ending()?))
    }

    fn check(&mut self, example: &Task) -> Attempt<()> {
        match example.prompt.is_empty() && !self.toolbox.has_environment() {
            true => Err(NO_PROMPT.into()),
            false => Ok(()),
        }
    }
}

impl Conversation<'_> {
    /// Makes the prompt: the task's, and what the environment adds to its last message.
    fn open(&mut self, job: &Job) -> Attempt<()> {
        let mut messages = match &job.task.prompt {
            Prompt::Text(text) => vec![Message::new("user", text)],
            Prompt::Messages(messages) => messages.clone(),
        };
        let last = messages.last_mut().ok_or(NOTHING_ASKED)?;
        if let Some(environment) = &mut self.environment {
            let request = json!({"do": "reset", "task": job.task.briefing(), "seed": job.seed});
            let start: Start = environment.request(request).map_err(blame("reset"))?;
            last.content += &start.observation;
            self.offer = start.offer;
        }
        if job.task.prompt.is_empty() && last.content.is_empty() {
            return Err(NOTHING_ASKED.into());
        }
        self.record.prompt = messages;
        Ok(())
    }

    fn take_turns(&mut self) -> Attempt<()> {
        let policy = self.session.policy();
        let framing = Framing { tools: self.offer.schemas.clone(), ..Framing::default() };
        let prompt = Prompt::Messages(self.record.prompt.clone());
        let mut ids = policy
            .encode(&Transcript::default(), &prompt, &framing)
            .map_err(|refusal| refusal.to_string())?;
        let end = ids.len().saturating_add(self.player.max_tokens);
        for turns_left in (0..self.player.max_turns).rev() {
            let question = Question { max_tokens: Some(end - ids.len()), ..Question::default() };
            let turn = self.session.begin_after(ids, question).and_then(Incoming::wait);
            let turn = turn.map_err(|refusal| refusal.to_string())?;
            let mut reply = ReplyReader { finds_calls: true, is_unfinished: false }.read(&turn.whole_text());
            reply.calls.iter_mut().for_each(|call| give_declared_types(call, &framing.tools));
            self.record.messages.push(assistant_message(&reply));
            let results = if turns_left > 0 { self.answer(&reply, turn.finish)? } else { Vec::new() };
            if results.is_empty() {
                break;
            }
            ids = [turn.prompt_ids, turn.completion_ids].concat();
            let longest = policy.limits.prompt.min(end - 1);
            let extended = policy.tokenizer.with_tool_results(ids, &results, &framing, longest);
            // With no room for them and a reply, the episode ends as the model left it.
            let Some(extended) = extended.map_err(|error| error.to_string())? else {
                if longest < end - 1 {
                    self.player.warn_of_long_conversation(longest);
                }
                break;
            };
            ids = extended;
            self.record.messages.extend(results);
        }
        Ok(())
    }

    /// A message for each call of `reply`, and one if it has tried a call that cannot be read.
    fn answer(&mut self, reply: &Reply, finish: Finish) -> Attempt<Vec<Message>> {
        let mut messages = Vec::new();
        for (call, result) in reply.calls.iter().zip(self.run_calls(reply)?) {
            if let Some(exception) = result.exception
                && self.player.toolbox.is_first_exception_of(&call.name)
            {
                show(&format!(
                    "note: the model is told when a tool fails, and tool_failure_share counts it. This is the first \
                     failure of `{}`: {exception}",
                    call.name
                ));
            }
            self.record.failures += usize::from(result.has_failed);
            messages.push(tool_message(&call.name, result.content));
        }
        if finish == Finish::Stop && reply.answer.contains(TOOL_CALL.open) {
            self.record.failures += 1;
            let advice = match self.session.policy().tokenizer.call_syntax() {
                CallSyntax::Json => MALFORMED_JSON,
                CallSyntax::Xml => MALFORMED_XML,
            };
            messages.push(tool_message("unknown", advice.to_owned()));
        }
        self.record.calls += messages.len();
        Ok(messages)
    }

    fn run_calls(&mut self, reply: &Reply) -> Attempt<Vec<ToolResult>> {
        if reply.calls.is_empty() {
            return Ok(Vec::new());
        }
        let request = json!({"do": "use", "calls": calls(reply).collect::<Value>()});
        let results = match &mut self.environment {
            Some(environment) => environment.request(request),
            None => self.player.toolbox.borrow(self.stop)?.request(request),
        };
        results.map_err(|setback| setback.reworded(|cause| format!("the tools failed: {cause}")))
    }

    fn ending(mut self) -> Attempt<Ending> {
        let mut reward = None;
        if let Some(environment) = &mut self.environment {
            let conclusion: Conclusion =
                environment.request(json!({"do": "conclude"})).map_err(blame("get_reward"))?;
            reward = conclusion.reward;
            self.record.environment = Some(conclusion.attributes);
        }
        let parts = BTreeMap::from_iter(self.offer.environment.zip(reward));
        Ok(Ending { reward, parts, tool_use: Some(self.record), ..Ending::default() })
    }
}

fn blame(method: &str) -> impl Fn(Setback) -> Setback {
    move |setback| setback.reworded(|cause| format!("the environment failed in `{method}`: {cause}"))
}

fn calls(reply: &Reply) -> impl Iterator<Item = Value> {
    reply.calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}))
}

/// In the form in which transformers parses a reply.
fn assistant_message(reply: &Reply) -> Message {
    let text = format!("{}{}", reply.preamble, reply.answer);
    let text = if reply.thinking.is_some() { text.trim_start() } else { &text };
    let mut message = Message::new("assistant", if reply.calls.is_empty() { text } else { text.trim_end() });
    if let Some(thinking) = &reply.thinking {
        message.extra.insert("reasoning_content".to_owned(), thinking.trim().into());
    }
    if !reply.calls.is_empty() {
        let wrapped = calls(reply).map(|call| json!({"type": "function", "function": call}));
        message.extra.insert("tool_calls".to_owned(), wrapped.collect());
    }
    message
}

fn tool_message(name: &str, content: String) -> Message {
    Message { extra: Map::from_iter([("name".to_owned(), name.into())]), ..Message::new("tool", content) }
}
