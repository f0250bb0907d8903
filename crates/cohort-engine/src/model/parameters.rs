//! Everything that a model holds on its device: what passes read, and what training changes.

use std::ops::Range;
use std::path::Path;

use cohort_ops::{Backend, Ranks};

use super::{CHECKPOINT_WEIGHTS, ModelConfig, STATE_FILES, StartingWeights};
use crate::decoder::{Decoder, Inputs, Model};
use crate::optimizer::Optimizer;
use crate::weights::{AdapterStart, CHUNK_VALUES, ComputeWeights, Layout, StoredTensors, read_factors};
use crate::{Error, Result, random_key, uniform};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Policy,
    /// The weights as they were loaded, unless others were adopted since.
    Reference,
}

/// Where the reference is, for a model that is trained.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReferencePlace {
    Nowhere,
    Device,
    /// It waits in the host's memory, and takes the policy's place to score.
    Host,
}

pub struct Parameters {
    pub backend: Box<dyn Backend>,
    pub decoder: Decoder,
    /// The model's own weights, which an adapter is merged into.
    pub base: StartingWeights,
    /// `None` for a model that is not trained.
    pub optimizer: Option<Optimizer>,
    pub trained: ComputeWeights,
    /// The weights under an adapter. Without one, all are in `trained`.
    frozen: Option<ComputeWeights>,
    /// `trained` as it was loaded.
    reference: Option<ComputeWeights>,
    /// Or this rank's shard of that, in the host's memory.
    parked_reference: Option<Vec<f32>>,
}

impl Parameters {
    /// A model that is trained has `ranks`, among which its optimiser is shared out.
    pub fn load(
        mut backend: Box<dyn Backend>,
        folder: &Path,
        config: &ModelConfig,
        ranks: Option<Ranks>,
        reference_place: ReferencePlace,
    ) -> Result<Self> {
        let device = &mut *backend;
        let decoder = config.decoder();
        let layout = decoder.trained();
        let base = StartingWeights::open(config, folder)?;
        let optimizer = ranks.map(|ranks| Optimizer::alloc(device, layout.len, ranks)).transpose()?;
        let trained = ComputeWeights::alloc(device, layout)?;
        let has_copy = reference_place == ReferencePlace::Device;
        let reference = has_copy.then(|| ComputeWeights::alloc(device, layout)).transpose()?;

        let copies = Vec::from_iter([&trained].into_iter().chain(&reference));
        let mut load_trained = |read: &dyn Fn(Range<usize>) -> Result<Vec<f32>>| {
            ComputeWeights::load(device, layout, read, optimizer.as_ref().map(Optimizer::master), &copies)
        };
        match config.adapter.as_ref().map(|adapter| &adapter.start) {
            None => load_trained(&|range| base.read(range))?,
            Some(AdapterStart::Folder(folder)) => {
                let values = read_factors(folder, layout)?;
                load_trained(&|range| Ok(values[range].to_vec()))?;
            }
            Some(AdapterStart::Checkpoint(folder)) => {
                let file =
                    StoredTensors::of_file(&folder.join(CHECKPOINT_WEIGHTS))?.laid_out(&layout.tensors)?;
                load_trained(&|range| file.read(range))?;
            }
            Some(&AdapterStart::Fresh { seed }) => {
                let values = fresh_adapter(layout, seed);
                load_trained(&|range| Ok(values[range].to_vec()))?;
            }
        }
        let frozen =
            config.adapter.as_ref().map(|_| ComputeWeights::alloc(device, &decoder.base)).transpose()?;
        if let Some(frozen) = &frozen {
            ComputeWeights::load(device, &decoder.base, &|range| base.read(range), None, &[frozen])?;
        }
        let parked_reference = match &optimizer {
            Some(optimizer) if reference_place == ReferencePlace::Host => {
                Some(shard_of(|range| base.read(range), optimizer)?)
            }
            _ => None,
        };
        Ok(Self { backend, decoder, base, optimizer, trained, frozen, reference, parked_reference })
    }

    pub fn policy<'a>(&'a mut self, inputs: &'a Inputs) -> Model<'a> {
        model(&mut *self.backend, &self.decoder, self.frozen.as_ref(), &self.trained, inputs)
    }

    /// Lends the reference. One that is parked comes to the device by way of the idle gradient buffer.
    pub fn with_reference<T>(&mut self, inputs: &Inputs, work: impl FnOnce(Model) -> Result<T>) -> Result<T> {
        let backend = &mut *self.backend;
        if let Some(reference) = &self.reference {
            return work(model(backend, &self.decoder, self.frozen.as_ref(), reference, inputs));
        }
        let Some((parked, optimizer)) = self.parked_reference.as_ref().zip(self.optimizer.as_mut()) else {
            return Err(Error::Unplanned("use a reference"));
        };
        let layout = self.decoder.trained();
        let reference = optimizer.gather_from_host(backend, parked)?;
        self.trained.set_all(backend, layout, reference);
        let result = work(model(backend, &self.decoder, None, &self.trained, inputs))?;
        optimizer.distribute(backend, layout, &self.trained)?;
        Ok(result)
    }

    /// Makes the present weights the reference, if there is one.
    pub fn adopt_reference(&mut self) -> Result<()> {
        let backend = &mut *self.backend;
        let optimizer = self.optimizer.as_mut().ok_or(Error::NOT_TRAINING)?;
        if let Some(reference) = &self.reference {
            optimizer.distribute(backend, self.decoder.trained(), reference)?;
        }
        if let Some(parked) = &mut self.parked_reference {
            *parked = backend.read_floats(optimizer.state.weights)?;
        }
        Ok(())
    }

    /// Takes the reference, if there is one, from a file of master weights.
    pub fn restore_reference(&mut self, file: &Path) -> Result<()> {
        let layout = self.decoder.trained();
        let optimizer = self.optimizer.as_ref().ok_or(Error::NOT_TRAINING)?;
        let weights = StoredTensors::of_file(file)?.laid_out(&layout.tensors)?;
        if let Some(reference) = &self.reference {
            ComputeWeights::load(
                &mut *self.backend,
                layout,
                &|range| weights.read(range),
                None,
                &[reference],
            )?;
        }
        if let Some(parked) = &mut self.parked_reference {
            *parked = shard_of(|range| weights.read(range), optimizer)?;
        }
        Ok(())
    }

    /// Takes the master weights and Adam's two moments from a checkpoint. The reference stays.
    pub fn restore(&mut self, checkpoint: &Path, updates: i32) -> Result<()> {
        let backend = &mut *self.backend;
        let layout = self.decoder.trained();
        let optimizer = self.optimizer.as_mut().ok_or(Error::NOT_TRAINING)?;
        let [weights, mean, variance] =
            STATE_FILES.map(|name| StoredTensors::of_file(&checkpoint.join(name))?.laid_out(&layout.tensors));
        let weights = weights?;
        let master = Some(optimizer.master());
        ComputeWeights::load(backend, layout, &|range| weights.read(range), master, &[&self.trained])?;

        let shard = &optimizer.shard;
        for (file, array) in [(mean?, optimizer.state.mean), (variance?, optimizer.state.variance)] {
            for start in (shard.start..shard.end.min(layout.len)).step_by(CHUNK_VALUES) {
                let values = file.read(start..shard.end.min(start + CHUNK_VALUES))?;
                backend.write_floats(array.shaped(start - shard.start, 1, values.len()), &values);
            }
        }
        optimizer.updates = updates;
        Ok(())
    }
}

fn shard_of(read: impl FnOnce(Range<usize>) -> Result<Vec<f32>>, optimizer: &Optimizer) -> Result<Vec<f32>> {
    let mut shard = read(optimizer.shard.clone())?;
    shard.resize(optimizer.shard.len(), 0.0);
    Ok(shard)
}

/// `trained` is the adapter if there are `frozen` weights under it, and otherwise the whole model.
fn model<'a>(
    backend: &'a mut (dyn Backend + 'static),
    decoder: &'a Decoder,
    frozen: Option<&'a ComputeWeights>,
    trained: &'a ComputeWeights,
    inputs: &'a Inputs,
) -> Model<'a> {
    Model { backend, decoder, weights: frozen.unwrap_or(trained), adapter: frozen.map(|_| trained), inputs }
}

/// As PEFT starts: each A uniform within 1 / sqrt(inputs), and each B zero.
fn fresh_adapter(layout: &Layout, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; layout.len];
    for tensor in layout.tensors.iter().filter(|tensor| tensor.name.ends_with("lora_A.weight")) {
        let bound = (tensor.cols() as f64).sqrt().recip();
        for at in tensor.range.clone() {
            values[at] = ((2.0 * uniform(random_key(&[seed, at as u64])) - 1.0) * bound) as f32;
        }
    }
    values
}
