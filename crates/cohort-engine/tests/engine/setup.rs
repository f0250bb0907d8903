//! Loads an engine and drives it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cohort_cpu::{Cpu, Isa};
use cohort_cuda::{Cuda, Gpu};
use cohort_engine::{
    AdamW, Backend, Engine, Error, Gradient, GroupTokens, MemoryPlan, ModelConfig, Precision, Profile, Ranks,
    Request, RequestId, Sampled, Sampler, Sampling, Slopes, TokenRow, Update, Vocabulary, Weights, Workload,
};

use crate::compare::Tensors;
use crate::fixtures::{self, Example, TOKENIZER_SIZE};

pub const PRECISIONS: [Precision; 2] = [Precision::F32, Precision::Bf16];
pub const TEMPERATURE: f32 = 0.7;
pub const ADAMW: AdamW =
    AdamW { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.0, max_grad_norm: 1.0 };

#[derive(Clone)]
pub struct Setup {
    pub folder: PathBuf,
    pub precision: Precision,
    /// `None` is the best one.
    pub isa: Option<Isa>,
    pub on_gpu: bool,
    /// Plans as for a backend whose sampler and trainer round differently.
    pub feigns_inexact: bool,
    pub ranks: Ranks,
    pub threads: usize,
    pub longest_row: usize,
    pub sequences: usize,
    pub fresh_tokens: usize,
    pub group: Option<GroupTokens>,
    pub budget_bytes: u64,
    pub adjust_plan: fn(&mut MemoryPlan),
    pub end_tokens: Vec<u32>,
}

impl Setup {
    pub fn of(family: &str) -> Self {
        Self::at(&fixtures::model(family))
    }

    pub fn at(folder: &impl AsRef<Path>) -> Self {
        Self {
            folder: folder.as_ref().to_owned(),
            precision: Precision::F32,
            isa: None,
            on_gpu: false,
            feigns_inexact: false,
            ranks: Ranks::alone(),
            threads: 1,
            longest_row: 400,
            sequences: 32,
            fresh_tokens: 0,
            group: None,
            budget_bytes: 1 << 30,
            adjust_plan: |_| {},
            end_tokens: Vec::new(),
        }
    }

    /// This setup on each instruction set that the machine has, with a name for messages.
    pub fn on_every_isa(&self) -> Vec<(String, Self)> {
        let on = |isa: Isa| {
            (format!("{:?} {}", self.precision, isa.name()), Self { isa: Some(isa), ..self.clone() })
        };
        Isa::available().into_iter().map(on).collect()
    }

    pub fn plan(&self) -> Result<MemoryPlan, Error> {
        let workload = Workload::Training {
            longest_row: self.longest_row,
            sequences: self.sequences,
            reference: true,
            ranks: self.ranks.count,
            fresh_tokens: self.fresh_tokens,
            group: self.group,
        };
        let profile = if self.on_gpu { Cuda::profile_for } else { Profile::cpu }(self.precision);
        let profile = Profile { is_exact: profile.is_exact && !self.feigns_inexact, ..profile };
        let mut plan = MemoryPlan::new(
            &ModelConfig::read_with_weights(&self.folder)?,
            profile,
            &workload,
            self.budget_bytes,
            None,
        )?;
        (self.adjust_plan)(&mut plan);
        Ok(plan)
    }

    pub fn load_with(&self, backend: Box<dyn Backend>, plan: MemoryPlan) -> Result<Engine, Error> {
        let vocabulary = Vocabulary { end_tokens: self.end_tokens.clone(), decodable: TOKENIZER_SIZE };
        Engine::load(
            backend,
            &self.folder,
            ModelConfig::read_with_weights(&self.folder)?,
            plan,
            vocabulary,
            self.ranks.clone(),
        )
    }

    pub fn backend(&self) -> Box<dyn Backend> {
        if self.on_gpu {
            cohort_emulator::install(env!("CARGO_TARGET_TMPDIR"));
            return Box::new(Cuda::new(&Gpu::open(0, None).unwrap(), self.precision).unwrap());
        }
        Box::new(Cpu::with_isa(
            self.precision,
            self.threads,
            self.isa.unwrap_or_else(|| Isa::choose().unwrap()),
        ))
    }

    pub fn try_load(&self) -> Result<Engine, Error> {
        self.load_with(self.backend(), self.plan()?)
    }

    #[track_caller]
    pub fn load(&self) -> Engine {
        self.try_load().unwrap()
    }

    /// The gradient of a fresh engine after one call to the trainer for each of `calls`.
    pub fn gradient<'a>(&self, calls: impl IntoIterator<Item = &'a [Example]>) -> Tensors {
        let mut engine = self.load();
        let mut gradient = engine.gradient().unwrap();
        for examples in calls {
            accumulate(&mut gradient, examples, TEMPERATURE);
        }
        gradient.values().unwrap()
    }
}

pub fn rows(examples: &[Example]) -> Vec<TokenRow<'_>> {
    examples.iter().map(Example::row).collect()
}

/// The log-probabilities of all completions, one after another.
pub fn log_probs(engine: &mut Engine, examples: &[Example], weights: Weights) -> Vec<f32> {
    let scores = engine.score(&rows(examples), TEMPERATURE, weights).unwrap();
    scores.into_iter().flat_map(|scores| scores.logp).collect()
}

fn accumulate(gradient: &mut Gradient, examples: &[Example], temperature: f32) {
    let slopes_of = |example: &Example| Slopes {
        logp: example.logp_slopes.clone(),
        entropy: example.entropy_slopes.clone(),
    };
    gradient.accumulate(&rows(examples), temperature, |row, _| slopes_of(&examples[row])).unwrap();
}

pub fn gradient_of<'a>(engine: &'a mut Engine, examples: &[Example], temperature: f32) -> Gradient<'a> {
    let mut gradient = engine.gradient().unwrap();
    accumulate(&mut gradient, examples, temperature);
    gradient
}

pub fn update(engine: &mut Engine, examples: &[Example], adamw: AdamW) -> Update {
    gradient_of(engine, examples, TEMPERATURE).apply(adamw).unwrap()
}

pub fn train(engine: &mut Engine, examples: &[Example]) {
    assert!(update(engine, examples, ADAMW).applied);
}

pub fn plain(max_tokens: usize) -> Sampling {
    Sampling { temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0.0, max_tokens }
}

/// `count` requests that differ in their random keys alone.
pub fn group(prompt: &[u32], sampling: Sampling, count: usize) -> Vec<Request> {
    let request =
        |sample| Request { prompt: prompt.to_vec(), sampling, key: cohort_engine::random_key(&[sample]) };
    (0..count as u64).map(request).collect()
}

pub fn submit(sampler: &mut Sampler, requests: &[Request]) -> Vec<RequestId> {
    requests.iter().map(|request| sampler.submit(request.clone()).unwrap()).collect()
}

/// Polls until the sampler is idle.
pub fn drain(sampler: &mut Sampler) -> BTreeMap<RequestId, Sampled> {
    let mut finished = BTreeMap::new();
    for _ in 0..100_000 {
        if sampler.is_idle() {
            return finished;
        }
        for (id, sampled) in sampler.poll().unwrap() {
            assert!(finished.insert(id, sampled).is_none(), "a request finished twice");
        }
    }
    panic!("the sampler does not finish");
}

/// The results in the order of `requests`.
pub fn sample(engine: &mut Engine, requests: &[Request]) -> Vec<Sampled> {
    sample_with(&mut engine.sampler(), requests)
}

pub fn sample_with(sampler: &mut Sampler, requests: &[Request]) -> Vec<Sampled> {
    let ids = submit(sampler, requests);
    let finished = drain(sampler);
    assert!(finished.keys().eq(&ids));
    finished.into_values().collect()
}
