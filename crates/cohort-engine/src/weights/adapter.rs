//! LoRA: which projections get a low-rank addition, `W x + scale * B (A x)`.

use std::ops::Range;
use std::path::PathBuf;

use super::{Layout, Tensor};
use crate::Result;

/// Both matrices of every routed expert.
pub const EXPERTS: &str = "experts";
pub const ROUTER: &str = "router";
/// What an adapter can adapt: the linear layers of all families but the output layer, and then those two.
pub const TARGETS: [&str; 17] = [
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "qkv_proj",
    "gate_up_proj",
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_b",
    "in_proj_a",
    "out_proj",
    "shared_expert_gate",
    EXPERTS,
    ROUTER,
];

pub(super) const FUSED_EXPERTS: &str = "gate_up_proj";

#[derive(Clone, Debug)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    /// Whether `alpha` is divided by the root of the rank, and not by the rank.
    pub is_rank_stabilised: bool,
    /// Whether the experts' fused gate and up have twice the rank and twice the alpha, as PEFT gives them when its
    /// targets name the two apart.
    pub doubles_fused_experts: bool,
    /// Whether its names are those of a text model that was loaded without its vision tower. They stay as they came.
    pub is_for_text_model: bool,
    /// Among [`TARGETS`].
    pub targets: Vec<String>,
    pub start: AdapterStart,
    /// The model that it adapts, as the user would name it.
    pub base: String,
    /// Of that model's weights. An adapter from elsewhere has none.
    pub base_checksum: Option<u32>,
    /// Whether it was last trained on weights in NF4. That of an adapter from elsewhere is not known.
    pub has_quantized_base: bool,
}

#[derive(Clone, Debug)]
pub enum AdapterStart {
    /// A is random and B is zero, so the model starts as its base.
    Fresh {
        seed: u64,
    },
    Folder(PathBuf),
    /// Of a run that trained this adapter.
    Checkpoint(PathBuf),
}

/// Every part of a weight needs its whole factor A, which is therefore kept from one part to the next.
#[derive(Default)]
pub struct ReadFactor {
    range: Range<usize>,
    values: Vec<f32>,
}

impl Adapter {
    pub(crate) fn rank_of(&self, weight: &str) -> usize {
        if self.doubles_fused_experts && weight.ends_with(FUSED_EXPERTS) { 2 * self.rank } else { self.rank }
    }

    pub(crate) fn scale_of(&self, weight: &str) -> f32 {
        let rank = self.rank_of(weight) as f64;
        let alpha = self.alpha * (rank / self.rank as f64);
        (alpha / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32
    }

    /// The target that a weight belongs to, such as `up_proj` for `model.layers.0.mlp.up_proj.weight`.
    pub(crate) fn target_of(weight: &str) -> Option<&'static str> {
        match weight.rsplit('.').nth(1).filter(|_| !weight.ends_with(".bias"))? {
            "gate" => Some(ROUTER),
            module => TARGETS.into_iter().find(|&target| target == module),
        }
    }

    pub(crate) fn adapts(&self, weight: &str) -> bool {
        Self::target_of(weight).is_some_and(|own| self.targets.iter().any(|target| target == own))
    }

    /// PEFT's name for the factor `A` or `B` of a weight. It wraps the experts' module once for each of its two.
    pub(crate) fn factor_name(weight: &str, factor: char) -> String {
        let (module, parameter) = weight.rsplit_once('.').expect("a weight belongs to a module");
        let inner = if parameter == FUSED_EXPERTS { ".base_layer" } else { "" };
        format!("base_model.model.{module}{inner}.lora_{factor}.weight")
    }

    /// A `part` of one of the model's tensors, with `scale * B A` added if the adapter has `factors` for it.
    pub(crate) fn merged(
        &self,
        weight: &Tensor,
        part: Range<usize>,
        factors: &Layout,
        latest_a: &mut ReadFactor,
        read_base: impl FnOnce(Range<usize>) -> Result<Vec<f32>>,
        mut read_factors: impl FnMut(Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        if !self.adapts(&weight.name) {
            return read_base(part);
        }
        let [a_start, b_start] = ['A', 'B'].map(|factor| {
            factors.tensor(&Self::factor_name(&weight.name, factor)).expect("it has its factors").range.start
        });
        let rank = self.rank_of(&weight.name);
        let cols = weight.cols();
        let expert_rows = weight.shape[weight.shape.len() - 2];
        let rows = (part.start - weight.range.start) / cols..(part.end - weight.range.start).div_ceil(cols);
        let experts = rows.start / expert_rows..rows.end.div_ceil(expert_rows);
        let of_items = |start: usize, items: &Range<usize>, len: usize| {
            start + items.start * len..start + items.end * len
        };
        let a_range = of_items(a_start, &experts, rank * cols);
        if latest_a.range != a_range {
            *latest_a = ReadFactor { values: read_factors(a_range.clone())?, range: a_range };
        }
        let a = &latest_a.values;
        let b = read_factors(of_items(b_start, &rows, rank))?;
        let whole_rows = of_items(weight.range.start, &rows, cols);
        let mut values = read_base(whole_rows.clone())?;

        let scale = self.scale_of(&weight.name);
        let mut change = vec![0.0; cols];
        for ((row, values), b) in rows.zip(values.chunks_mut(cols)).zip(b.chunks(rank)) {
            let a = &a[(row / expert_rows - experts.start) * rank * cols..];
            change.fill(0.0);
            for (&b, a) in b.iter().zip(a.chunks(cols)) {
                change.iter_mut().zip(a).for_each(|(change, a)| *change += b * a);
            }
            values.iter_mut().zip(&change).for_each(|(weight, change)| *weight += scale * change);
        }
        Ok(values[part.start - whole_rows.start..part.end - whole_rows.start].to_vec())
    }
}
