//! Mixtures of experts: their arithmetic in bf16, their load, and the replay of the sampler's routing.

use cohort_cuda::Cuda;
use cohort_engine::{
    AdamW, Adapter, AdapterStart, Engine, ExpertLoad, MemoryPlan, ModelConfig, Precision, Routes, Weights,
    Workload,
};
use serde_json::json;

use crate::compare::{assert_each_within, assert_within, bits, largest_gap};
use crate::fixtures::{Example, WITH_EXPERTS, edited, random_batch, recorded};
use crate::setup::{ADAMW, Setup, TEMPERATURE, gradient_of, group, log_probs, plain, sample_with, update};

/// With all experts chosen, rounding cannot change a choice. The limits are those for the other families in bf16.
#[test]
fn bf16_stays_near_f32() {
    for (family, experts) in WITH_EXPERTS.into_iter().zip([5, 6, 4]) {
        let folder = edited(family, json!({"num_experts_per_tok": experts}));
        let batch = recorded(family).rows;
        let exact = Setup::at(&folder);
        for (name, rounded) in (Setup { precision: Precision::Bf16, ..exact.clone() }).on_every_isa() {
            let [ours, expected] =
                [&rounded, &exact].map(|setup| log_probs(&mut setup.load(), &batch, Weights::Policy));
            assert_within(&format!("{family} {name}"), largest_gap(&ours, &expected), 2e-1);
            assert_each_within(family, &rounded.gradient([&batch[..]]), &exact.gradient([&batch[..]]), 1e-1);
        }
    }
}

#[test]
fn the_load_counts_each_choice_of_each_distinct_token() {
    let mut engine = Setup::of("qwen3_moe").load();
    let row = &random_batch(1, 1)[0];
    let load = load_of(&mut engine, &[row.clone(), row.clone()]);
    let tokens = (row.prompt.len() + row.completion.len() - 1) as f64;
    assert_eq!(Vec::from_iter(load.chunks(6).map(|layer| layer.iter().sum::<f64>())), [3.0 * tokens; 2]);
    assert_eq!(engine.take_expert_load().imbalance(), None);

    let load = ExpertLoad { experts: 4, tokens: vec![2.0, 2.0, 2.0, 2.0, 6.0, 0.0, 2.0, 0.0] };
    assert_eq!([load.imbalance(), load.idle_share()], [Some(2.0), Some(0.25)]);
}

fn load_of(engine: &mut Engine, batch: &[Example]) -> Vec<f64> {
    engine.take_expert_load();
    gradient_of(engine, batch, TEMPERATURE);
    engine.take_expert_load().tokens
}

/// A large update stands in for rounding that differs: the routers would now choose otherwise.
fn check_replay(setup: &Setup) {
    let mut engine = setup.load();
    let requests = [group(&[5; 40], plain(30), 3), group(&[5, 6, 7], plain(30), 2)].concat();
    let sampled = sample_with(&mut engine.sampler_for_update(), &requests);
    let example = |(request, sampled): (&cohort_engine::Request, cohort_engine::Sampled)| Example {
        prompt: request.prompt.clone(),
        completion: sampled.ids,
        logp_slopes: sampled.logprobs,
        entropy_slopes: Vec::new(),
    };
    let batch = Vec::from_iter(requests.iter().zip(sampled).map(example));
    let unknown = random_batch(1, 2);
    assert!(batch.iter().all(|row| engine.routes().covers(row.row())));
    assert!(!engine.routes().covers(unknown[0].row()));
    let mut stored = Vec::new();
    engine.replace_routes(Routes::default()).write(&mut stored).unwrap();

    let as_sampled = load_of(&mut engine, &batch);
    update(&mut engine, &batch, AdamW { lr: 0.05, ..ADAMW });
    assert_ne!(load_of(&mut engine, &batch), as_sampled);
    let by_own_choice = |engine: &mut Engine| {
        [log_probs(engine, &unknown, Weights::Policy), log_probs(engine, &batch, Weights::Reference)]
            .map(|x| bits(&x))
    };
    let without_routes = by_own_choice(&mut engine);

    engine.replace_routes(Routes::read(&mut &stored[..]).unwrap());
    assert_eq!(load_of(&mut engine, &batch), as_sampled);
    assert_eq!(by_own_choice(&mut engine), without_routes);
}

#[test]
fn the_trainer_sends_tokens_where_the_sampler_did() {
    for family in WITH_EXPERTS {
        let adjust_plan = |plan: &mut MemoryPlan| {
            plan.cache_pages = 8;
            plan.split.micro_batch_tokens = 100;
        };
        check_replay(&Setup { feigns_inexact: true, longest_row: 80, adjust_plan, ..Setup::of(family) });
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn so_does_that_of_a_gpu() {
    check_replay(&Setup { on_gpu: true, ..Setup::of("qwen3_moe") });
}

/// On a GPU, with an adapter of rank 16 on the first of the model's `targets`.
pub fn plan_with_adapter(
    config: &mut ModelConfig,
    targets: usize,
    longest_row: usize,
    budget_bytes: u64,
) -> MemoryPlan {
    config.adapter = Some(Adapter {
        rank: 16,
        alpha: 32.0,
        is_rank_stabilised: false,
        doubles_fused_experts: false,
        is_for_text_model: false,
        targets: config.targets()[..targets].iter().map(|&target| target.to_owned()).collect(),
        start: AdapterStart::Fresh { seed: 0 },
        base: String::new(),
        base_checksum: None,
        has_quantized_base: false,
    });
    let workload = Workload::Training {
        longest_row,
        sequences: 128,
        reference: true,
        ranks: 1,
        fresh_tokens: 0,
        group: None,
    };
    MemoryPlan::new(config, Cuda::profile_for(Precision::Bf16), &workload, budget_bytes, None).unwrap()
}

/// Qwen3-30B-A3B, with 16 prompts and 8 completions of 3,072 tokens.
#[test]
fn an_adapter_on_30b_fits_on_one_80_gb_gpu() {
    let shape = json!({
        "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_local_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "mlp_only_layers": [], "max_position_embeddings": 40_960,
    });
    let mut config = ModelConfig::read(edited("qwen3_moe", shape).path()).unwrap();
    assert_eq!(config.parameters(), 30_532_122_624);
    assert_eq!(config.targets(), ["q_proj", "k_proj", "v_proj", "o_proj", "experts", "router"]);
    let plan = plan_with_adapter(&mut config, 4, 4096, 76_000_000_000);
    println!("{plan}, {} pages", plan.cache_pages);
    assert!(plan.cache_pages >= 16 * 4096 / 16, "at least 16 of the longest rows are sampled at once");
}
