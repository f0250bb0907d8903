//! A model before its weights load: everything that can be checked cheaply, and then the engine.

mod adapter;
mod checkpoint;
mod device;
mod identity;
mod locate;
mod teacher;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cohort_engine::{
    Adapter, AdapterStart, CHECKPOINT_WEIGHTS, Engine, Export, MemoryPlan, ModelConfig, Start, Vocabulary,
    Workload,
};
use cohort_tasks::{ChatOptions, Generation, Preamble, Sampling, Tokenizer, TokenizerFiles};
use serde::{Deserialize, Serialize};

pub use self::adapter::targets as adapter_targets;
pub use self::device::{Device, available_bytes, cores};
pub use self::identity::Identity;
use self::locate::{Located, Lookup, locate, with_template};
pub use self::teacher::Teacher;
use crate::ranks::Team;
use crate::settings::run_layout::{ADAPTER, run_that_saved};
use crate::settings::{Chat, Settings};
use crate::support::checksum::{ChecksumWriter, checksum};
use crate::support::console::{is_silent, shell_word, tell};
use crate::support::error::{Error, Result};

/// The room for prompts that are not known beforehand, unless `rollout.max_prompt_tokens` says otherwise.
pub const USUAL_PROMPT_TOKENS: usize = 4096;

pub struct Model {
    folder: PathBuf,
    /// Which weights its name stands for, unless it is plainly a model's.
    provenance: Vec<String>,
    /// Of its own weights, once they have been read for it.
    base_checksum: Cell<Option<u32>>,
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub device: Device,
    opening: Opening,
    /// The setting that named it, for messages.
    named_by: &'static str,
}

/// What a model's files leave open. A run settles it when it begins, and keeps to that. Stored runs depend on these
/// names.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Opening {
    /// Whether a tied config wins over a stored output layer, as it did in the first release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_wrong_tie: bool,
    /// The time that the chat template prints, if it prints one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_time: Option<SystemTime>,
    /// Whether it takes supervised steps, or branched off a run that did. Those may amend the tokenizer's files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_examples: bool,
    /// The system prompt and the template options that it takes from its model. The model's folder may have others
    /// later, once its own run has saved it again. Releases that saved no settings with a model recorded nothing.
    pub inherited_prompt: Option<Preamble>,
}

impl Model {
    /// Downloads the model if need be, and reads all but its weights.
    pub fn open(settings: &Settings, team: &Team) -> Result<Self> {
        Self::open_as(settings, team, Opening::default())
    }

    /// The same, as a run opened it `earlier`.
    pub fn open_as(settings: &Settings, team: &Team, earlier: Opening) -> Result<Self> {
        Self::open_for(&Lookup::default(), settings, team, earlier)
    }

    fn open_for(lookup: &Lookup, settings: &Settings, team: &Team, earlier: Opening) -> Result<Self> {
        let device = Device::choose(settings, team)?;
        let Located { folder, mut config, mut files, provenance } =
            team.leader_first("the model's download", || locate(settings, lookup))?;
        // What is worth noting of a checkpoint's starting model was said when its run began.
        let speaks = !is_silent() && lookup.through.is_empty();
        let keeps_wrong_tie = earlier.keeps_wrong_tie && config.has_wrong_tie;
        if keeps_wrong_tie {
            config.keep_wrong_tie();
        }
        if keeps_wrong_tie && speaks {
            tell(
                "note: an earlier version of Cohort began this run, and passed over the model's lm_head.weight, since \
                 its config ties that to the embedding. The run keeps them tied; a new run would use the stored one.",
            );
        }
        let now = team.follow("the time", || Ok(earlier.template_time.unwrap_or_else(SystemTime::now)))?;
        let has_examples = earlier.has_examples || settings.supervised().is_some();
        if let Some(template) = &settings.chat_template {
            files = with_template(files, template, team)?;
        }
        let saved_prompt = earlier.inherited_prompt.map_or_else(|| files.preamble(), Ok)?;
        let inherited_prompt = Some(saved_prompt.without(settings.drop_saved.as_deref().unwrap_or_default()));
        let options = ChatOptions {
            chat: (settings.data.chat != Chat::Auto).then_some(settings.data.chat == Chat::True),
            system_prompt: settings.system_prompt.clone(),
            template_kwargs: settings.chat_template_kwargs.clone(),
            inherited: inherited_prompt.clone(),
            generation: Some(generation(settings)),
            now: Some(now),
            may_train_on_tools: settings.workflow.agent.is_some()
                || settings.workflow.tools.is_some()
                || has_examples,
            learns_to_end_turns: has_examples,
            // Notes come from any thread, and only this one knows whether its rank speaks.
            tell: speaks.then_some(|note| tell(format!("note: {note}"))),
        };
        let tokenizer = Tokenizer::new(files, options)?;
        let template_time = tokenizer.reads_clock().then_some(now);
        let opening = Opening { keeps_wrong_tie, template_time, has_examples, inherited_prompt };
        Self {
            folder,
            provenance,
            base_checksum: Cell::default(),
            config,
            tokenizer,
            device,
            opening,
            named_by: "model",
        }
        .checked_across_ranks()
    }

    /// The weights are compared later, since reading them is slow.
    fn checked_across_ranks(self) -> Result<Self> {
        if self.device.team.count() > 1 {
            let checksums = checksums(self.tokenizer.files()).into_iter();
            self.device.team.check_same(
                "the model's files",
                checksums.map(|(name, sum)| (format!("the checksum of {name}"), sum)),
            )?;
        }
        Ok(self)
    }

    pub fn plan(&self, workload: &Workload) -> Result<MemoryPlan> {
        let plan = MemoryPlan::new(&self.config, self.device.profile, workload, self.device.budget, None);
        plan.map_err(|error| self.device.explain(error))
    }

    pub fn load(mut self, settings: &Settings, plan: MemoryPlan) -> Result<(Engine, Tokenizer)> {
        if plan.training {
            self.check_start_of_training()?;
        }
        self.check_adapters_base()?;
        let adapter = self.config.adapter.as_ref().map_or_else(String::new, |adapter| {
            format!(
                " and {:.1}M in an adapter of rank {}",
                self.config.trained_parameters() as f64 / 1e6,
                adapter.rank
            )
        });
        let held = if self.config.is_quantized() { " in NF4" } else { "" };
        tell(format!(
            "{}: {}{}, {:.1}M parameters{held}{adapter}, on {}",
            self.named_by,
            settings.model,
            self.provenance(),
            self.config.parameters() as f64 / 1e6,
            self.device
        ));
        self.notes().for_each(tell);
        self.note_of_saved_prompt(settings).into_iter().for_each(tell);
        if settings.quantize.is_some() && !self.config.is_quantized() && !plan.training {
            tell(
                "note: with a teacher, `quantize` is for the teacher alone. To quantise this model, name it as model=RUN",
            );
        }
        let end_tokens = self.tokenizer.end_tokens().to_vec();
        let vocabulary = Vocabulary { end_tokens, decodable: self.tokenizer.decodable() };
        let backend = self.device.start(settings, plan.training)?;
        let ranks = self.device.team.ranks;
        Ok((Engine::load(backend, &self.folder, self.config, plan, vocabulary, ranks)?, self.tokenizer))
    }

    fn note_of_saved_prompt(&self, settings: &Settings) -> Option<String> {
        let inherited = self.tokenizer.inherited_settings();
        // A teacher reads the student's prompts.
        let first = inherited.first().filter(|_| self.named_by == "model")?;
        let effect = if settings.data.chat == Chat::False {
            "but that does not apply to plain text (data.chat=false). To put a system prompt before the text, give \
             system_prompt=TEXT"
                .to_owned()
        } else {
            format!(
                "and is prompted in the same way here. To change that, set your own, or give {first}=null"
            )
        };
        Some(format!(
            "note: the model was saved with the {} that it was trained with, {effect}.",
            inherited.join(" and ")
        ))
    }

    /// What is unusual about the weights that are about to load.
    fn notes(&self) -> impl Iterator<Item = &'static str> {
        let config = &self.config;
        let is_stored = |adapter: &Adapter| !matches!(adapter.start, AdapterStart::Fresh { .. });
        let is_beside_adapter =
            run_that_saved(&self.folder).is_some() && self.folder.with_file_name(ADAPTER).is_dir();
        let is_merged = is_beside_adapter || self.folder.join(ADAPTER).is_dir();
        let notes = [
            config.has_wrong_tie.then_some(
                "note: the model's config.json ties its output layer to its embedding, but its files hold a different \
                 lm_head.weight. That is used, as in transformers.",
            ),
            (config.has_short_rope() && config.adapter.as_ref().is_some_and(is_stored)).then_some(
                "note: an adapter does not record long_rope. If this one was trained with long_rope=true, add that.",
            ),
            config.is_expanded().then_some(
                "note: the model's 4-bit weights are not NF4 in blocks of 64, so they are held at full size. \
                 quantize=nf4 would quantise them again.",
            ),
            (config.is_quantized() && is_merged).then_some(
                "warning: this model has an adapter merged into it, and quantising rounds most of that away. Name the \
                 run or its adapter/ instead.",
            ),
        ];
        notes.into_iter().flatten()
    }

    /// To follow its name in a message.
    fn provenance(&self) -> String {
        if self.provenance.is_empty() { String::new() } else { format!(" ({})", self.provenance.join("; ")) }
    }

    /// A run goes on needing what it started from.
    fn check_start_of_training(&self) -> Result<()> {
        let checkpoint = match (&self.config.start, &self.config.adapter) {
            (Start::Export(export), _) => &export.checkpoint,
            (_, Some(Adapter { start: AdapterStart::Checkpoint(checkpoint), .. })) => checkpoint,
            _ => return Ok(()),
        };
        let export = format!("`cohort export {} FOLDER`", shell_word(&checkpoint.display().to_string()));
        if matches!(self.config.start, Start::Export(_)) && self.config.adapter.is_some() {
            return Err(Error::input(format!(
                "an adapter must name a model that PEFT can load, and a checkpoint is none. Make one with {export} \
                 and give model=FOLDER, or train all weights with lora=null"
            )));
        }
        tell(format!(
            "note: resuming this run will need the checkpoint that it starts from, which that one's run removes if it \
             goes on. {export} keeps a copy that will do."
        ));
        Ok(())
    }

    /// Writes what a run on this model would have saved at `checkpoint`. No weights are loaded.
    pub fn export(mut self, checkpoint: &Path, folder: &Path) -> Result<()> {
        self.check_adapters_base()?;
        let adapter_folder = folder.join(ADAPTER);
        self.export_of(checkpoint).write(folder, &adapter_folder)?;
        if self.config.adapter.is_some() {
            self.tokenizer.save_beside_adapter(&adapter_folder)?;
        }
        // A model that is opened for a checkpoint tells no notes by itself.
        self.tokenizer.note_of_stop_strings().into_iter().for_each(|note| tell(format!("note: {note}")));
        Ok(self.tokenizer.save(folder)?)
    }

    fn export_of(&self, checkpoint: &Path) -> Export {
        Export {
            config: self.config.clone(),
            model: self.folder.clone(),
            checkpoint: checkpoint.to_owned(),
            precision: self.device.profile.precision,
        }
    }

    /// Of the weights that it starts from, wherever they lie. A checkpoint has that of its export, so either can
    /// stand for the other.
    pub fn checksum(&self) -> Result<u32> {
        let of_adapter = match self.config.adapter.as_ref().map(|adapter| &adapter.start) {
            Some(AdapterStart::Folder(folder)) => weights_checksum(folder)?,
            Some(AdapterStart::Checkpoint(folder)) => file_checksum(&folder.join(CHECKPOINT_WEIGHTS))?,
            Some(AdapterStart::Fresh { .. }) | None => 0,
        };
        Ok(self.base_checksum()? ^ of_adapter)
    }

    fn base_checksum(&self) -> Result<u32> {
        let checksum = match (self.base_checksum.get(), &self.config.start) {
            (Some(known), _) => known,
            (None, Start::Files) => weights_checksum(&self.folder)?,
            (None, Start::Random(weights)) => crc32fast::hash(&weights.seed.to_le_bytes()),
            (None, Start::Export(export)) => {
                let mut sum = ChecksumWriter::default();
                export.stream_weights(&mut sum)?;
                sum.0.finalize()
            }
        };
        self.base_checksum.set(Some(checksum));
        Ok(checksum)
    }

    /// Another base than the adapter was trained on may be meant, so that is no error. Whatever goes on to
    /// save the adapter has asked for `checksum`, and the adapter takes this base's with it.
    fn check_adapters_base(&mut self) -> Result<()> {
        if let Some(Adapter { base_checksum: Some(trained_on), base, .. }) = &self.config.adapter
            && *trained_on != self.base_checksum()?
        {
            tell(format!(
                "warning: the adapter was trained on other weight files than {base} now has. For the model \
                 as it was trained, give the merged one that was saved with the adapter, and no lora.adapter"
            ));
        }
        let is_quantized = self.config.is_quantized();
        if let Some(adapter) = &mut self.config.adapter {
            if adapter.has_quantized_base && !is_quantized {
                tell(
                    "warning: the adapter was trained on a base in NF4. For the model as it was trained, add quantize=nf4",
                );
            }
            adapter.has_quantized_base = is_quantized;
            adapter.base_checksum = self.base_checksum.get();
        }
        Ok(())
    }
}

fn generation(settings: &Settings) -> Generation {
    let rollout = &settings.rollout;
    let sampling = Sampling {
        temperature: rollout.temperature,
        top_p: rollout.top_p,
        top_k: rollout.top_k,
        min_p: rollout.min_p,
        repetition_penalty: 1.0,
        max_tokens: Some(rollout.max_tokens),
    };
    Generation {
        sampling: (!settings.algorithm.is_supervised()).then_some(sampling),
        stop: rollout.stop.clone(),
    }
}

/// Of a model's config, tokenizer and chat template, by file name.
fn checksums(files: &TokenizerFiles) -> BTreeMap<String, u32> {
    files.in_use().map(|(name, bytes)| (name.to_owned(), crc32fast::hash(bytes))).collect()
}

fn weights_checksum(folder: &Path) -> Result<u32> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors"));
    files.try_fold(0, |sum, path| Ok(sum ^ file_checksum(&path)?))
}

fn file_checksum(path: &Path) -> Result<u32> {
    checksum(path).map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
}
