//! The adapter that the `lora` settings ask for: a stored one, or a fresh one.

use std::path::{Path, PathBuf};

use cohort_engine::{Adapter, AdapterStart, EXPERTS, ModelConfig, ROUTER};
use tempfile::TempDir;

use crate::settings::{Lora, Settings};
use crate::support::error::{Error, Result};
use crate::support::random::Stream;

pub struct StoredAdapter {
    pub adapter: Adapter,
    pub tokenizer: OwnTokenizer,
    /// Which of a run's it is, if it was named by the run or a checkpoint.
    pub provenance: Option<String>,
}

/// The folder with the tokenizer files that an adapter has in place of its model's, if any.
pub enum OwnTokenizer {
    Beside(PathBuf),
    Scratch(TempDir),
}

impl OwnTokenizer {
    pub fn folder(&self) -> &Path {
        match self {
            Self::Beside(folder) => folder,
            Self::Scratch(folder) => folder.path(),
        }
    }
}

impl StoredAdapter {
    pub fn read(folder: PathBuf) -> Result<Self> {
        Ok(Self {
            adapter: Adapter::read(&folder)?,
            tokenizer: OwnTokenizer::Beside(folder),
            provenance: None,
        })
    }

    /// Refuses settings that describe another adapter.
    pub fn check_agrees_with(&self, lora: &Lora) -> Result<()> {
        let Adapter { rank, alpha, targets, .. } = &self.adapter;
        if lora.rank.is_some_and(|given| given != *rank)
            || lora.alpha.is_some_and(|given| given != *alpha)
            || lora.targets.as_ref().is_some_and(|given| given != targets)
        {
            return Err(Error::input(format!(
                "the adapter has rank {rank} and alpha {alpha}, on {}; make lora.rank, lora.alpha and lora.targets agree \
                 with that. For a new adapter on top of it, name the merged model, such as model=RUN/model",
                targets.join(", ")
            )));
        }
        Ok(())
    }
}

pub fn is_wanted(lora: &Lora) -> bool {
    lora.rank.is_some() || lora.adapter.is_some()
}

/// `None` without `lora.rank`.
pub fn fresh(settings: &Settings, base: String, config: &ModelConfig) -> Option<Adapter> {
    let rank = settings.lora.rank?;
    Some(Adapter {
        rank,
        alpha: settings.lora.alpha.unwrap_or(2.0 * rank as f64),
        is_rank_stabilised: false,
        doubles_fused_experts: false,
        is_for_text_model: false,
        targets: targets(&settings.lora, config),
        start: AdapterStart::Fresh { seed: Stream::Adapter.key(settings.seed, &[]) },
        base,
        base_checksum: None,
        has_quantized_base: false,
    })
}

pub fn targets(lora: &Lora, config: &ModelConfig) -> Vec<String> {
    let usual = config.targets().into_iter().filter(|target| ![EXPERTS, ROUTER].contains(target));
    lora.targets.clone().unwrap_or_else(|| usual.map(str::to_owned).collect())
}

/// PEFT passes over a target that the model lacks, and the adapter is then smaller than its user thinks.
pub fn check_targets(targets: &[String], named_by: &str, config: &ModelConfig) -> Result<()> {
    let present = config.targets();
    let Some(lacking) = targets.iter().find(|target| !present.contains(&target.as_str())) else {
        return Ok(());
    };
    let means_experts =
        present.contains(&EXPERTS) && ["gate_proj", "up_proj", "down_proj"].contains(&lacking.as_str());
    let fix = if means_experts {
        "For its routed experts, name `experts` in place of their projections"
    } else {
        "Choose among those"
    };
    Err(Error::input(format!(
        "{named_by} {lacking}, which the model lacks; it has {}. {fix}",
        present.join(", ")
    )))
}
