//! The update for conversations of 8 turns: as one token tree, and with each turn as a row of its own.
//!
//! `cargo bench -p cohort-engine --bench conversation -- MODEL_FOLDER`

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use cohort_cpu::Cpu;
use cohort_engine::{
    AdamW, Engine, MemoryPlan, ModelConfig, Profile, Ranks, Scores, Slopes, TokenRow, Vocabulary, Workload,
};
use cohort_ops::Precision;

const CONVERSATIONS: usize = 2;
const TURNS: usize = 8;
const OBSERVATION_TOKENS: usize = 48;
const REPLY_TOKENS: usize = 16;
const TURN_TOKENS: usize = OBSERVATION_TOKENS + REPLY_TOKENS;

fn main() -> Result<(), Box<dyn Error>> {
    let argument = std::env::args().skip(1).find(|word| word != "--bench");
    let folder = PathBuf::from(argument.ok_or("name a model's folder")?);
    println!("| precision | shared | row by row | times faster | relative difference of the gradients |");
    println!("|---|---|---|---|---|");
    for precision in [Precision::Bf16, Precision::F32] {
        let config = ModelConfig::read(&folder)?;
        let mut random = fastrand::Rng::with_seed(0);
        let tokens = CONVERSATIONS * TURNS * TURN_TOKENS;
        let ids: Vec<u32> = (0..tokens).map(|_| random.u32(..config.vocab_size() as u32)).collect();
        let rows: Vec<TokenRow> = ids.chunks(TURNS * TURN_TOKENS).flat_map(turns).collect();

        let workload = Workload::Training {
            longest_row: TURNS * TURN_TOKENS,
            sequences: 1,
            reference: false,
            ranks: 1,
            fresh_tokens: 0,
            group: None,
        };
        let plan = MemoryPlan::new(&config, Profile::cpu(precision), &workload, u64::MAX, None)?;
        let vocabulary = Vocabulary { end_tokens: Vec::new(), decodable: config.vocab_size() };
        let cpu = Cpu::new(precision, std::thread::available_parallelism()?.get())?;
        let mut engine = Engine::load(Box::new(cpu), &folder, config, plan, vocabulary, Ranks::alone())?;

        // The first pass also pays for touching the memory.
        update(&mut engine, &rows, rows.len())?;
        let (shared_seconds, shared) = update(&mut engine, &rows, rows.len())?;
        let (separate_seconds, separate) = update(&mut engine, &rows, 1)?;
        let difference =
            norm(shared.iter().zip(&separate).map(|(a, b)| a - b)) / norm(separate.iter().copied());
        let ratio = separate_seconds / shared_seconds;
        println!(
            "| {precision:?} | {shared_seconds:.1} s | {separate_seconds:.1} s | {ratio:.1} | {difference:.0e} |"
        );
    }
    Ok(())
}

fn turns(conversation: &[u32]) -> impl Iterator<Item = TokenRow<'_>> {
    (1..=TURNS).map(|turn| {
        let (prompt, completion) =
            conversation[..turn * TURN_TOKENS].split_at(turn * TURN_TOKENS - REPLY_TOKENS);
        TokenRow { prompt, completion }
    })
}

/// The seconds and the gradient of an update that can share only among `together` rows. The weights stay.
fn update(
    engine: &mut Engine,
    rows: &[TokenRow],
    together: usize,
) -> Result<(f64, Vec<f32>), Box<dyn Error>> {
    let slopes = |_, scores: Scores| Slopes {
        logp: vec![1.0; scores.logp.len()],
        entropy: vec![0.0; scores.logp.len()],
    };
    let start = Instant::now();
    let mut sum = engine.gradient()?;
    rows.chunks(together).try_for_each(|rows| sum.accumulate(rows, 1.0, slopes))?;
    let passes = start.elapsed();
    let gradient = sum.values()?.into_values().flatten().collect();
    let start = Instant::now();
    sum.apply(AdamW { lr: 0.0, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.0, max_grad_norm: 1.0 })?;
    Ok(((passes + start.elapsed()).as_secs_f64(), gradient))
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
