//! The names that files give to tensors. They differ by family, and by the version of transformers that wrote them.
//! Any known spelling is read. A model is written as its makers publish it, which is what every engine loads.

use super::Tensor;

/// A part of a name, as the layout has it and as some files do.
#[derive(Clone, Copy, Debug)]
pub struct Renaming {
    own: &'static str,
    stored: &'static str,
}

/// How a family's models are written.
#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    pub renamed: &'static [Renaming],
    /// Whether each expert has tensors of its own.
    pub splits_experts: bool,
    /// Whether the files may hold modules that are not trained.
    pub has_untrained: bool,
}

/// For a text model that lies beside a vision tower.
pub const NESTED: &[Renaming] = &[Renaming { own: "model.", stored: "model.language_model." }];
/// The same, as transformers 4 nested it.
pub const PREFIXED: &[Renaming] = &[
    Renaming { own: "model.", stored: "language_model.model." },
    Renaming { own: "lm_head.", stored: "language_model.lm_head." },
];
pub const GRANITE_EXPERTS: &[Renaming] = &[
    Renaming { own: "_moe.experts.gate_up_proj", stored: "_moe.input_linear.weight" },
    Renaming { own: "_moe.experts.down_proj", stored: "_moe.output_linear.weight" },
    Renaming { own: "_moe.router.weight", stored: "_moe.router.layer.weight" },
];

/// What takes no part in predicting the next token of a text: vision towers, and heads that guess further ahead.
pub const UNTRAINED_MODULES: [&str; 4] = ["visual", "vision_tower", "multi_modal_projector", "mtp"];

impl Spelling {
    pub const PLAIN: Self = Self { renamed: &[], splits_experts: false, has_untrained: false };

    /// The file's tensors, for those of a layout.
    pub fn stored(&self, tensors: &[Tensor]) -> Vec<Tensor> {
        let pieces = |tensor: &Tensor| {
            let split = if self.splits_experts { one_by_one(tensor) } else { None };
            split.unwrap_or_else(|| vec![tensor.clone()])
        };
        let rename = |name: String, renaming: &Renaming| name.replacen(renaming.own, renaming.stored, 1);
        let renamed =
            |tensor: Tensor| Tensor { name: self.renamed.iter().fold(tensor.name, rename), ..tensor };
        tensors.iter().flat_map(pieces).map(renamed).collect()
    }

    /// Whether transformers loads the text model as a part of another.
    pub fn is_wrapped(&self) -> bool {
        self.renamed.iter().any(|renaming| renaming.stored.contains("language_model"))
    }
}

/// The layout's name for a tensor of a model's file, or of an adapter's.
pub fn own_name(stored: &str) -> String {
    let renamings = NESTED.iter().chain(PREFIXED).chain(GRANITE_EXPERTS);
    renamings.fold(stored.to_owned(), |name, renaming| name.replacen(renaming.stored, renaming.own, 1))
}

pub fn is_untrained(name: &str) -> bool {
    name.split('.').any(|module| UNTRAINED_MODULES.contains(&module))
}

/// A tensor of all experts, as the linear layers of each. `None` for any other tensor.
pub fn one_by_one(tensor: &Tensor) -> Option<Vec<Tensor>> {
    let (experts, projections) = match tensor.name.rsplit_once('.')? {
        (experts, "gate_up_proj") => (experts, &["gate_proj", "up_proj"][..]),
        (experts, "down_proj") => (experts, &["down_proj"][..]),
        _ => return None,
    };
    let count = tensor.shape[0] * projections.len();
    let len = tensor.range.len() / count;
    let piece = |index: usize| {
        let expert = index / projections.len();
        let start = tensor.range.start + index * len;
        Tensor {
            name: format!("{experts}.{expert}.{}.weight", projections[index % projections.len()]),
            shape: vec![len / tensor.cols(), tensor.cols()],
            range: start..start + len,
            dither: tensor.dither_at(start),
            form: tensor.form,
        }
    };
    Some((0..count).map(piece).collect())
}
