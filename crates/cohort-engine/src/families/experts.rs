//! What the families with experts have in common.

use cohort_ops::{MOST_CHOICES, MOST_EXPERTS};

use super::config_file::{ConfigFile, Result};
use crate::decoder::ExpertsSpec;

/// Under Qwen's names, with weights that add up to 1 and no shared expert. The keys are those of the number of
/// experts, and of each one's width.
pub fn read(config: &ConfigFile, count_key: &str, width_key: &str) -> Result<ExpertsSpec> {
    let experts = config.size(count_key, MOST_EXPERTS)?;
    Ok(ExpertsSpec {
        router_module: "mlp.gate",
        experts_module: "mlp.experts",
        experts,
        choices: config.size("num_experts_per_tok", experts.min(MOST_CHOICES))?,
        intermediate: config.size(width_key, 1 << 20)?,
        renormalises: true,
        shared_intermediate: None,
    })
}
