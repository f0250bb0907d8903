//! Everything that a model holds on its device: what passes read, and what training changes.

use std::path::Path;

use cohort_ops::{Backend, Ranks};

use super::files::CHUNK_VALUES;
use super::layout::Flat;
use super::{ADAPTER_WEIGHTS, AdapterStart, ComputeWeights, Layout, ModelConfig, WeightFiles};
use crate::optimizer::Optimizer;
use crate::{Error, MemoryPlan, Result, Weights, random_key, uniform};

pub const NOT_TRAINING: Error = Error::Misuse("train under a plan for inference");

pub struct Parameters {
    /// The model's own files, which an adapter is merged into.
    pub files: WeightFiles,
    /// The weights under an adapter. Without one, all are in `trained`.
    pub frozen: Option<ComputeWeights>,
    pub trained: ComputeWeights,
    /// `trained` as it was loaded.
    pub reference: Option<ComputeWeights>,
    /// Or this rank's shard of that, in the host's memory.
    pub parked_reference: Option<Vec<f32>>,
    pub optimizer: Option<Optimizer>,
}

impl Parameters {
    pub fn load(
        backend: &mut dyn Backend,
        folder: &Path,
        config: &ModelConfig,
        layout: &Layout,
        plan: &MemoryPlan,
        ranks: Ranks,
    ) -> Result<Self> {
        let (files, flat) = (WeightFiles::of_model(folder, &layout.base)?, layout.trained());
        let optimizer = plan.training.then(|| Optimizer::alloc(backend, flat.len, ranks)).transpose()?;
        let trained = ComputeWeights::alloc(backend, flat)?;
        let reference = (plan.reference && !plan.parks_reference)
            .then(|| ComputeWeights::alloc(backend, flat))
            .transpose()?;
        let master = optimizer.as_ref();
        let sets: Vec<_> = [&trained].into_iter().chain(&reference).collect();
        match config.adapter.as_ref().map(|adapter| &adapter.start) {
            None => ComputeWeights::load(backend, flat, &|range| files.read(range), master, &sets),
            Some(AdapterStart::Folder(folder)) => {
                let file = WeightFiles::open(&[folder.join(ADAPTER_WEIGHTS)], flat)?;
                ComputeWeights::load(backend, flat, &|range| file.read(range), master, &sets)
            }
            Some(&AdapterStart::Fresh { seed }) => {
                let values = fresh_adapter(flat, seed);
                ComputeWeights::load(backend, flat, &|range| Ok(values[range].to_vec()), master, &sets)
            }
        }?;
        let frozen =
            config.adapter.as_ref().map(|_| ComputeWeights::alloc(backend, &layout.base)).transpose()?;
        if let Some(frozen) = &frozen {
            ComputeWeights::load(backend, &layout.base, &|range| files.read(range), None, &[frozen])?;
        }
        let park = |Optimizer { shard, .. }: &Optimizer| {
            let own = files.read(shard.start.min(flat.len)..shard.end.min(flat.len));
            own.map(|mut values| {
                values.resize(shard.len(), 0.0);
                values
            })
        };
        let parked_reference = master.filter(|_| plan.parks_reference).map(park).transpose()?;
        Ok(Self { files, frozen, trained, reference, parked_reference, optimizer })
    }

    pub fn optimizer(&mut self) -> Result<&mut Optimizer> {
        self.optimizer.as_mut().ok_or(NOT_TRAINING)
    }

    /// Puts a parked reference in the place of `trained`, by way of the idle gradient buffer, or brings `trained` back.
    pub fn swap_in(&mut self, backend: &mut dyn Backend, flat: &Flat, weights: Weights) -> Result<()> {
        let (Some(parked), Some(optimizer)) = (&self.parked_reference, &mut self.optimizer) else {
            return Ok(());
        };
        if weights == Weights::Policy {
            return optimizer.distribute(backend, flat, &self.trained);
        }
        optimizer.borrow()?;
        backend.write_floats(optimizer.state.gradients, parked);
        optimizer
            .whole(backend, optimizer.state.gradients)
            .map(|values| self.trained.pack(backend, flat, values))
    }

    /// Takes the master weights and Adam's two moments from their files. The reference stays.
    pub fn restore(&self, backend: &mut dyn Backend, flat: &Flat, paths: [&Path; 3]) -> Result<()> {
        let optimizer @ Optimizer { shard, state, .. } = self.optimizer.as_ref().ok_or(NOT_TRAINING)?;
        let [weights, mean, variance] = paths.map(|path| WeightFiles::open(&[path.to_owned()], flat));
        let (weights, end) = (weights?, shard.end.min(flat.len));
        ComputeWeights::load(backend, flat, &|range| weights.read(range), Some(optimizer), &[&self.trained])?;
        for (file, array) in [(mean?, state.mean), (variance?, state.variance)] {
            for start in (shard.start..end).step_by(CHUNK_VALUES) {
                let values = file.read(start..end.min(start + CHUNK_VALUES))?;
                backend.write_floats(array.shaped(start - shard.start, 1, values.len()), &values);
            }
        }
        Ok(())
    }
}

/// As PEFT starts: each A uniform within 1 / sqrt(inputs), and each B zero.
fn fresh_adapter(flat: &Flat, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; flat.len];
    for tensor in flat.tensors.iter().filter(|tensor| tensor.name.ends_with("lora_A.weight")) {
        let bound = (tensor.shape[1] as f64).sqrt().recip();
        for at in tensor.range.clone() {
            values[at] = ((2.0 * uniform(random_key(&[seed, at as u64])) - 1.0) * bound) as f32;
        }
    }
    values
}
