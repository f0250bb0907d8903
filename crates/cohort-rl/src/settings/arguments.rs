//! The part of a command line that gives settings.

use std::path::{Path, PathBuf, absolute};

use super::branching;
use super::layer::{Entry, Layer, Origin, Source};
use super::recipes::Recipe;
use super::resolved::Resolved;
use super::run_layout::{
    ADAPTER, CONFIG as RUN_CONFIG, MODEL, Saved, checkpoint, current, is_run, nothing_saved,
};
use super::saved_prompt::{DROP_SAVED, saved_by_run};
use super::schema::is_setting;
use crate::settings::dialects;
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// Stands for the value of a bare `--key`, which is true but is no text. No argument can hold this character.
const BARE: &str = "\0";

#[derive(clap::Args)]
pub struct Arguments {
    /// A recipe (a built-in's name or a YAML file) or, except for train, a run's folder or a checkpoint; and settings as KEY=VALUE, --KEY=VALUE or --KEY VALUE
    #[arg(value_name = "RECIPE | KEY=VALUE")]
    words: Vec<String>,
    /// Settings from a YAML file, over those of the recipe; may be repeated
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
}

/// What the settings are for, which decides the ones that must be given.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Train,
    /// A program brings a reward that no setting names.
    TrainWithOwnReward,
    Eval,
    /// `generate`, `score` and `serve`.
    Inference,
}

impl Purpose {
    pub(super) fn trains(self) -> bool {
        matches!(self, Self::Train | Self::TrainWithOwnReward)
    }
}

impl Arguments {
    pub fn of(words: Vec<String>) -> Self {
        Self { words, config: Vec::new() }
    }

    /// With one more setting, after the others.
    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.words.push(format!("{key}={value}"));
        self
    }

    /// Resolves the settings without loading a model or data, and tells the user of anything surprising.
    pub fn resolve(&self, purpose: Purpose) -> Result<Resolved> {
        resolve(self.layers(purpose, false)?, purpose, tell)
    }

    /// The settings of `run`, under these. They must go on as those in the file `began_with` did. Without one, the
    /// run ended before it wrote anything, and these alone start it.
    pub fn resolve_resuming(
        &self,
        run: &Path,
        began_with: Option<&Path>,
        purpose: Purpose,
    ) -> Result<Resolved> {
        let own = self.layers(purpose, began_with.is_some())?;
        let source = Source::Rule("--resume".to_owned());
        let output = Entry::new("output", run.display().to_string().into(), source.clone().into());
        let last = vec![Layer { source, entries: vec![output] }];
        let typed_output =
            own.last().and_then(|typed| typed.entries.iter().rfind(|entry| entry.key == "output"));
        if let Some(output) = typed_output.filter(|output| absolute(output.text()).ok() != absolute(run).ok())
        {
            return Err(
                output.fault("a resumed run stays in its folder; copy that first, and resume the copy")
            );
        }
        let Some(began_with) = began_with else {
            let is_typed = own.iter().all(|layer| layer.source == Source::CommandLine);
            if is_typed && !names_model(&dialects::translate(own.clone(), &mut Vec::new())?) {
                return Err(Error::input(format!(
                    "there is no run to resume in {}; name the folder of an earlier run, such as runs/quickstart-1",
                    run.display()
                )));
            }
            return resolve([own, last].concat(), purpose, tell);
        };
        let config = run.join(RUN_CONFIG);
        let earlier = of_file(began_with)?;
        let resolved = continuing(&earlier, Layer::stored(&config)?, [own, last].concat(), purpose)?;
        for change in resolved.changes_from(&earlier, &Source::File(config)) {
            tell(format!("note: {change}. That may change on resuming."));
        }
        Ok(resolved)
    }

    fn layers(&self, purpose: Purpose, is_resumed: bool) -> Result<Vec<Layer>> {
        let mut recipes = Vec::new();
        let mut typed = Layer::new(Source::CommandLine);
        for word in &self.words {
            match word.split_once('=') {
                Some((key, text)) if !Path::new(word).exists() => {
                    typed.assign(key, Some(text).filter(|&text| text != BARE))
                }
                // Hydra's way to remove an option.
                _ if word.strip_prefix('~').is_some_and(dialects::is_option) => typed.assign(word, None),
                _ => recipes.push(word),
            }
        }
        let files = self.config.iter().map(|file| Layer::file(file)).collect::<Result<Vec<_>>>()?.concat();
        let names_model = names_model(files.iter().chain([&typed]));
        let mut layers = match recipes[..] {
            [] => Vec::new(),
            [recipe] => match saved_at(Path::new(recipe)).filter(|_| !purpose.trains()) {
                Some(saved) => run_layers(&saved, names_model)?,
                None => Layer::recipe(recipe)?,
            },
            [first, second, ..] => return Err(stray_word(first, second, purpose)),
        };
        if let Some(from) = typed.entries.iter().rfind(|entry| entry.key == "from" && !entry.value.is_null())
        {
            match branching::inherited(Path::new(&from.text()), &layers) {
                Ok(inherited) => layers = inherited,
                // A job script repeats --from, when that checkpoint may be gone and the branch has its own.
                Err(_) if is_resumed => {}
                Err(error) => return Err(error),
            }
        }
        layers.extend(files);
        layers.push(typed);
        Ok(layers)
    }
}

/// The error for a `word` that is no setting, when the command has its `recipe` already.
fn stray_word(recipe: &str, word: &str, purpose: Purpose) -> Error {
    let fix = if is_setting(word) {
        format!("Write it with `=` and no spaces, as {word}=VALUE")
    } else if Recipe::named(word).is_ok() {
        "A command takes one recipe. To add the settings of a YAML file, write --config FILE".to_owned()
    } else if word.ends_with(".yaml") || word.ends_with(".yml") {
        format!("To add this file's settings, write --config {word}")
    } else if purpose == Purpose::Inference && word.contains(' ') {
        r#"Prompts go to standard input, as in: echo '{"prompt": "Hello"}' | cohort generate RUN"#.to_owned()
    } else {
        "Write a setting as KEY=VALUE. A value with spaces needs quotes, as in system_prompt='Be brief', and a list \
         needs brackets, as in reward=[number,boxed]"
            .to_owned()
    };
    Error::input(format!("`{word}` is not a KEY=VALUE setting, and the recipe is `{recipe}` already. {fix}"))
}

fn names_model<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> bool {
    layers.into_iter().flat_map(|layer| &layer.entries).any(|entry| entry.key == "model")
}

/// The `given` layers over the `stored` ones, if the `earlier` run goes on under them.
///
/// Another trainer's option may mean one thing on top of Cohort's settings, and another in a whole command of that
/// trainer's. A job script repeats the command that began the run, so either meaning will do.
fn continuing(
    earlier: &Resolved,
    stored: Vec<Layer>,
    given: Vec<Layer>,
    purpose: Purpose,
) -> Result<Resolved> {
    let attempt = |to_translate: Vec<Layer>, beneath: Vec<Layer>, notes: &mut Vec<String>| {
        let mut layers = dialects::translate(to_translate, notes)?;
        // The first layer has the trainer's defaults.
        layers.splice(1..1, beneath);
        let resolved = Resolved::new(&layers, purpose, notes)?;
        resolved.check_continues(earlier).map(|()| resolved)
    };
    let mut notes = Vec::new();
    let mut resolved = attempt([stored.clone(), given.clone()].concat(), Vec::new(), &mut notes);
    if resolved.is_err() {
        let mut notes_alone = Vec::new();
        if let Ok(alone) = attempt(given, stored, &mut notes_alone) {
            resolved = Ok(alone);
            notes = notes_alone;
        }
    }
    notes.into_iter().for_each(tell);
    resolved
}

/// The settings in a run's `config.yaml`, or in a checkpoint's copy of it.
pub fn of_file(config: &Path) -> Result<Resolved> {
    resolve(Layer::stored(config)?, Purpose::TrainWithOwnReward, drop)
}

/// A run's stored settings by their dotted keys, unchecked.
pub fn as_written(file: &Path) -> Result<serde_json::Map<String, serde_json::Value>> {
    Ok(Layer::stored(file)?
        .into_iter()
        .flat_map(|layer| layer.entries)
        .map(|entry| (entry.key, entry.value))
        .collect())
}

fn resolve(layers: Vec<Layer>, purpose: Purpose, note: fn(String)) -> Result<Resolved> {
    let mut notes = Vec::new();
    let layers = dialects::translate(layers, &mut notes);
    let resolved = layers.and_then(|layers| Resolved::new(&layers, purpose, &mut notes));
    notes.into_iter().for_each(note);
    resolved
}

/// In a recipe's place, a folder with settings is a run even if it holds a model too.
fn saved_at(path: &Path) -> Option<Saved<'_>> {
    Saved::at(path).or_else(|| is_run(path).then_some(Saved::Run(path)))
}

/// A run's own settings, with its trained model. If the user `names_model`, that takes its place whole.
fn run_layers(saved: &Saved, names_model: bool) -> Result<Vec<Layer>> {
    let (Saved::Run(path) | Saved::Checkpoint(path)) = saved;
    let config = saved.config()?;
    let source = Source::Rule(format!("the run {}", path.display()));
    let entry = |key, value| Entry::new(key, value, Origin::from(source.clone()));
    // What the run did to its model is in the saved one.
    let settled = ["init", if names_model { "lora" } else { "chat_template" }];
    let mut entries = Vec::from(settled.map(|key| entry(key, serde_json::Value::Null)));
    if !names_model {
        let TrainedWeights { folder, keys } = TrainedWeights::of(saved, &config)?;
        let folder = Path::new(".").join(folder).display().to_string();
        entries.extend(keys.iter().map(|key| entry(key, folder.as_str().into())));
        // The config speaks for the run's own prompt. What the run has inherited is only in the model.
        entries.push(entry(DROP_SAVED, saved_by_run(as_written(&saved.recorded_config()?)?)));
    }
    Ok([Layer::stored(&config)?, vec![Layer { source, entries }]].concat())
}

/// Where a run's latest weights are, and the settings that must name them.
struct TrainedWeights {
    folder: PathBuf,
    keys: &'static [&'static str],
}

impl TrainedWeights {
    fn of(saved: &Saved, config: &Path) -> Result<Self> {
        const BOTH: &[&str] = &["model", "lora.adapter"];
        let written = as_written(config)?;
        let text = |key| written.get(key).and_then(|value| value.as_str());
        let in_checkpoint = |path: &Path| Self {
            folder: path.to_owned(),
            keys: if text("lora.adapter").is_some() { BOTH } else { &["model"] },
        };
        let run = match *saved {
            Saved::Checkpoint(path) => return Ok(in_checkpoint(path)),
            Saved::Run(run) => run,
        };
        if let Some(folder) = current(run, ADAPTER) {
            // Another run moves on, whereas the adapter names the very folder that it was trained on.
            let began_at_run = text("model").and_then(Saved::at).is_some();
            return Ok(Self { folder, keys: if began_at_run { BOTH } else { &["lora.adapter"] } });
        }
        if let Some(folder) = current(run, MODEL) {
            return Ok(Self { folder, keys: &["model"] });
        }
        checkpoint::latest_step(run).map(|_| in_checkpoint(run)).ok_or_else(|| nothing_saved(run))
    }
}

/// Rewrites `--key=value`, `--key value` and a bare `--key` as `key=value`, unless `--key` is a flag of the
/// command itself. clap cannot take flags that it was not told of.
pub fn flags_to_assignments(words: Vec<String>, mut program: clap::Command) -> Vec<String> {
    program.build();
    let command = words.get(1).and_then(|name| program.find_subcommand(name));
    let Some(command) = command.filter(|command| command.get_arguments().any(|arg| arg.get_id() == "words"))
    else {
        return words;
    };
    let own_flag = |name: &str| {
        let name = name.replace('_', "-");
        command.get_arguments().filter_map(clap::Arg::get_long).find(|long| *long == name)
    };
    let is_value = |word: &String| {
        let assigns = |(key, _)| is_setting(key) || dialects::is_option(key);
        !word.starts_with("--") && !word.split_once('=').is_some_and(assigns)
    };
    let mut words = words.into_iter().peekable();
    let mut rewritten = Vec::new();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix("--").filter(|flag| !flag.is_empty()) else {
            rewritten.push(word);
            continue;
        };
        let (name, assignment) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        rewritten.push(match own_flag(name) {
            Some(long) => format!("--{long}{assignment}"),
            None if assignment.is_empty() => {
                let most = if dialects::takes_several_words(name) { usize::MAX } else { 1 };
                let values: Vec<_> = std::iter::from_fn(|| words.next_if(is_value)).take(most).collect();
                match &values[..] {
                    [] => format!("{name}={BARE}"),
                    [value] => format!("{name}={value}"),
                    _ => format!("{name}=[{}]", values.join(", ")),
                }
            }
            None => flag.to_owned(),
        });
    }
    rewritten
}
