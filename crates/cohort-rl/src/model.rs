//! A model before its weights load: everything that can be checked cheaply, and then the engine.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cohort_engine::{Adapter, AdapterStart, Engine, MemoryPlan, ModelConfig, Split, Vocabulary, Workload};
use cohort_tasks::{ChatOptions, Tokenizer, TokenizerFiles};

use crate::console::{is_silent, tell};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::random::Stream;
use crate::settings::{Chat, Settings};
use crate::team::Team;
use crate::{checkpoint, hub};

/// The room for prompts that are not known beforehand, unless `rollout.max_prompt_tokens` says otherwise.
pub const USUAL_PROMPT_TOKENS: usize = 4096;

pub struct Model {
    folder: PathBuf,
    /// Of the weights in `folder`, once they have been read for it.
    base_checksum: Cell<Option<u32>>,
    pub config: ModelConfig,
    pub tokenizer: Tokenizer,
    pub device: Device,
}

impl Model {
    /// Downloads the model if need be, and reads all but its weights.
    pub fn open(settings: &Settings, team: &Team) -> Result<Self> {
        let device = Device::choose(settings, team)?;
        let (folder, adapter) = team.leader_first(|| locate(settings))?;
        let mut config = ModelConfig::read(&folder)?;
        config.adapter = adapter;
        let options = ChatOptions {
            chat: (settings.data.chat != Chat::Auto).then_some(settings.data.chat == Chat::True),
            system_prompt: settings.system_prompt.clone(),
            template_kwargs: settings.chat_template_kwargs.clone(),
            may_train_on_tools: settings.workflow.agent.is_some(),
            // Notes come from any thread, and only this one knows whether its rank speaks.
            tell: if is_silent() { None } else { Some(|note| tell(format!("note: {note}"))) },
        };
        let mut files = TokenizerFiles::read(&folder)?;
        if let Some(Adapter { start: AdapterStart::Folder(own), .. }) = &config.adapter {
            files = files.under_adapter(own)?;
        }
        let tokenizer = Tokenizer::new(files, options)?;
        Self { folder, base_checksum: Cell::default(), config, tokenizer, device }.checked_across_ranks()
    }

    /// The weights are compared later, since reading them is slow.
    fn checked_across_ranks(self) -> Result<Self> {
        if self.device.team.count() > 1 {
            let checksums = self.description_checksums().into_iter();
            self.device
                .team
                .check_same(checksums.map(|(name, sum)| (format!("the checksum of {name}"), sum)))?;
        }
        Ok(self)
    }

    /// Of its config, tokenizer and chat template as they are used, by file name.
    pub fn description_checksums(&self) -> BTreeMap<String, u32> {
        self.tokenizer
            .files()
            .in_use()
            .map(|(name, bytes)| (name.to_owned(), crc32fast::hash(bytes)))
            .collect()
    }

    /// `split` is that of the run that is resumed.
    pub fn plan(&self, workload: &Workload, split: Option<Split>) -> Result<MemoryPlan> {
        let plan = MemoryPlan::new(&self.config, self.device.profile, workload, self.device.budget, split);
        plan.map_err(|error| self.device.explain(error))
    }

    pub fn load(mut self, settings: &Settings, plan: MemoryPlan) -> Result<(Engine, Tokenizer)> {
        self.check_adapters_base()?;
        let adapter = self.config.adapter.as_ref().map_or_else(String::new, |adapter| {
            format!(
                " and {:.1}M in an adapter of rank {}",
                self.config.trained_parameters() as f64 / 1e6,
                adapter.rank
            )
        });
        tell(format!(
            "model: {}, {:.1}M parameters{adapter}, on {}",
            settings.model,
            self.config.parameters() as f64 / 1e6,
            self.device
        ));
        let end_tokens = self.tokenizer.end_tokens().to_vec();
        let vocabulary = Vocabulary { end_tokens, decodable: self.tokenizer.decodable() };
        let (backend, ranks) = (self.device.start(settings, plan.training)?, self.device.team.ranks);
        Ok((Engine::load(backend, &self.folder, self.config, plan, vocabulary, ranks)?, self.tokenizer))
    }

    /// Of the weights that it starts from, wherever they lie.
    pub fn checksum(&self) -> Result<u32> {
        match self.config.adapter.as_ref().map(|adapter| &adapter.start) {
            Some(AdapterStart::Folder(folder)) => Ok(self.base_checksum()? ^ weights_checksum(folder)?),
            _ => self.base_checksum(),
        }
    }

    fn base_checksum(&self) -> Result<u32> {
        let checksum = self.base_checksum.get().map_or_else(|| weights_checksum(&self.folder), Ok)?;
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
        if let Some(adapter) = &mut self.config.adapter {
            adapter.base_checksum = self.base_checksum.get();
        }
        Ok(())
    }

    /// Refuses token ids that the model cannot take, or that do not leave `room` more in its context.
    pub fn check_row(&self, prompt: &[u32], completion: &[u32], room: usize) -> Result<()> {
        let ModelConfig { vocab_size, context, .. } = self.config;
        let tokens = prompt.len() + completion.len();
        let fault = if prompt.is_empty() {
            "the prompt is empty; it needs at least one token".to_owned()
        } else if tokens + room > context {
            let what = if completion.is_empty() { "the prompt" } else { "the prompt with its completion" };
            format!("{what} has {tokens} tokens, too long for the model's context of {context}; shorten it")
        } else if let Some(id) = prompt.iter().chain(completion).find(|&&id| id as usize >= vocab_size) {
            format!("the id {id} is outside the model's vocabulary of {vocab_size}; use its own tokenizer")
        } else {
            return Ok(());
        };
        Err(Error::input(fault))
    }
}

fn weights_checksum(folder: &Path) -> Result<u32> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).try_fold(0, |sum, path| {
        let unreadable = |error| Error::input(format!("cannot read {}: {error}", path.display()));
        Ok(sum ^ checkpoint::checksum(&path).map_err(unreadable)?)
    })
}

/// The folder of the model's own weights, and the adapter over them. `model` may itself name an adapter.
fn locate(settings: &Settings) -> Result<(PathBuf, Option<Adapter>)> {
    let (lora, folder) = (&settings.lora, hub::model_folder(&settings.model)?);
    let is_local = |name: &&String| Path::new(name).exists();
    let absolute = Some(&settings.model).filter(is_local).and_then(|path| std::path::absolute(path).ok());
    let base = absolute.map_or_else(|| settings.model.clone(), |path| path.display().to_string());
    let named = hub::is_adapter(&folder).then(|| Adapter::read(&folder)).transpose()?;
    let base = named.as_ref().map_or(base, |adapter| adapter.base.clone());
    let hint = |error| {
        let fix = format!("give model=BASE lora.adapter={}", settings.model);
        Error::input(format!("the adapter's own model cannot be had ({error}); {fix}"))
    };
    let folder = if named.is_some() { hub::model_folder(&base).map_err(hint)? } else { folder };
    let given = lora.adapter.as_ref().map(|name| Ok::<_, Error>(Adapter::read(&hub::model_folder(name)?)?));
    let adapter = match given.transpose()?.or(named) {
        Some(adapter) => Adapter { base, ..adapter },
        None => {
            let start = AdapterStart::Fresh { seed: Stream::Adapter.key(settings.seed, &[]) };
            let fresh = |rank: usize| {
                let (alpha, targets) = (lora.alpha.unwrap_or(2.0 * rank as f64), lora.targets());
                Adapter { rank, alpha, is_rank_stabilised: false, targets, start, base, base_checksum: None }
            };
            return Ok((folder, lora.rank.map(fresh)));
        }
    };
    let other_targets = lora.targets.is_some() && lora.targets() != adapter.targets;
    if lora.rank.is_some_and(|rank| rank != adapter.rank)
        || lora.alpha.is_some_and(|alpha| alpha != adapter.alpha)
        || other_targets
    {
        let Adapter { rank, alpha, targets, .. } = adapter;
        return Err(Error::input(format!(
            "the adapter has rank {rank} and alpha {alpha}, on {}; leave out lora.rank, lora.alpha and lora.targets",
            targets.join(", ")
        )));
    }
    Ok((folder, Some(adapter)))
}
