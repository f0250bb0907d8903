"""The experiments of docs/results.md. Change none of them in the light of its results."""

from dataclasses import dataclass

SEEDS = [0, 1, 2]
# In place of an arm's settings: TRL, on the quickstart's task.
TRL = "trl"
KL = "algorithm.kl_coef=0.04"


@dataclass(frozen=True)
class Experiment:
    # A file in recipes/.
    recipe: str
    # Each arm's name, and its settings.
    arms: dict[str, str]
    # Step metrics to show beside accuracy.
    metrics: tuple[str, ...] = ()
    # Whether time is part of the question, so that it needs an idle machine.
    is_timed: bool = False


EXPERIMENTS = {
    "median": Experiment(
        "graded.yaml",
        {
            "grpo, G = 2": "rollout.prompts=24",
            "grpo, G = 3": "rollout.group_size=3",
            "grpo, G = 8": "rollout.prompts=6 rollout.group_size=8",
            "mc_grpo, G = 2": "algorithm=mc_grpo",
        },
        ("no_signal_share",),
    ),
    # The pair without KL decides the default: beside advantages of 1000, a KL term hardly counts.
    "ties": Experiment(
        "graded.yaml",
        {
            f"{preset}{name}": f"algorithm={preset}{settings}"
            for name, settings in [("", ""), (", KL", f" {KL}")]
            for preset in ["mc_grpo", "mc_grpo_upstream_gsm8k"]
        },
        ("grad_norm", "kl"),
    ),
    "pruning": Experiment(
        "arithmetic.yaml",
        {
            "grpo": "",
            "cppo, 50%": "algorithm=cppo algorithm.allocation=false",
            "cppo, 75%": "algorithm=cppo algorithm.allocation=false algorithm.prune_rate=0.75",
            "raft_pp": "algorithm=raft_pp",
            # As in CPPO's paper. With a KL term, `grpo` cannot skip the rows whose advantage is 0.
            "grpo, KL": KL,
            "cppo, 75%, KL": f"algorithm=cppo algorithm.allocation=false algorithm.prune_rate=0.75 {KL}",
        },
        ("trained_share", "update_seconds"),
        is_timed=True,
    ),
    "staleness": Experiment(
        "stale.yaml",
        {
            # With ratios of exactly 1, the three are one algorithm.
            "on-policy": "algorithm=reinforce sync.interval=1",
            **{
                f"{preset}, interval 20": f"algorithm={preset} sync.interval=20"
                for preset in ["reinforce", "rec_one_side_is", "rec_one_side_nois"]
            },
            "weights alone, interval 20": "algorithm=reinforce algorithm.weight=ratio sync.interval=20",
        },
        ("clipped_share", "grad_norm"),
    ),
    "credit": Experiment(
        "game.yaml", {preset: f"algorithm={preset}" for preset in ["naive_grpo", "step_grpo", "gigpo"]}
    ),
    # The arms with longer replies were added after a first result: 16 tokens cut most drafts short.
    "chain": Experiment(
        "chain.yaml",
        {
            "three roles": "",
            "one agent, as many episodes": "workflow=single",
            "one agent, as many replies": "workflow=single rollout.prompts=24",
            "three roles, 64 tokens": "rollout.max_tokens=64",
            "one agent, 64 tokens": "workflow=single rollout.max_tokens=64",
        },
        ("grad_norm", "no_signal_share"),
    ),
    # The f32 arm was added after a first result, to explain it.
    "trl": Experiment(
        "beside_trl.yaml", {"Cohort": "", "TRL": TRL, "Cohort, f32": "precision=f32"}, is_timed=True
    ),
}
