"""The arms and claims of the laboratory's experiments. Change none of them in the light of its results."""

from .chain import ROLES
from .claims import Claim
from .laboratory import Arm, Experiment
from .tasks import GAME, PUZZLES, ROLES_LEARNT, SAMPLES, SMALL_BATCHES, STEPS, TEACHER, groups
from .training import Settings, Training

# An arm matches another if its accuracy is at most this many points lower.
MARGIN = 2
# That of the papers on MC-GRPO and CPPO.
KL: Settings = {"algorithm.kl_coef": 0.04}
GRADED: Settings = {"reward": {"use": "countdown", "graded": True}}


def preset(name: str) -> Training:
    return PUZZLES | {"algorithm": name}


def median(reward: Settings) -> Experiment:
    """Every arm draws the same number of samples. A group of `mc_grpo` has one more than it trains on."""
    sizes = [2, 4, 8]
    mean = {f"grpo, G = {size}": Arm(preset("grpo"), {**groups(size), **reward}) for size in [2, 3, 4, 8]}
    mc = {f"mc_grpo, G = {size}": Arm(preset("mc_grpo"), {**groups(size, 1), **reward}) for size in sizes}
    claims = [
        Claim("grpo, G = 8", "grpo, G = 2"),
        *(Claim(f"mc_grpo, G = {size}", f"grpo, G = {size}") for size in sizes),
        # The paper's own margin.
        Claim("mc_grpo, G = 2", "grpo, G = 8", margin=1),
        # The same groups of three, so that only the advantages differ.
        Claim("mc_grpo, G = 2", "grpo, G = 3"),
    ]
    return Experiment(mean | mc, claims, ["no_signal_share"])


def ties() -> Experiment:
    cases = {"": {}, ", graded": GRADED, ", KL": KL}
    presets = {"mean deviation": "mc_grpo", "upstream": "mc_grpo_upstream_gsm8k"}
    arms = {
        f"{scale}{case}": Arm(preset(name), {**groups(2, 1), **changes})
        for case, changes in cases.items()
        for scale, name in presets.items()
    }
    claims = [
        *(Claim(f"mean deviation{case}", f"upstream{case}", margin=MARGIN) for case in cases),
        Claim("upstream, KL", "mean deviation, KL", "kl"),
    ]
    return Experiment(arms, claims, ["grad_norm", "kl"])


def pruning() -> Experiment:
    """With allocation, the same tasks take fewer steps. `bnpo` is `cppo` without pruning."""
    arms = {}
    claims = []
    for case, kl in {"": {}, ", KL": KL}.items():
        whole = f"no pruning{case}"
        arms[whole] = Arm(preset("bnpo"), kl)
        for rate in [0.5, 0.75]:
            pruned = f"cppo, {rate:.0%}{case}"
            shorter = {"algorithm.prune_rate": rate, "steps": round(STEPS * (1 - rate))}
            arms[pruned] = Arm(preset("cppo") | shorter, kl)
            claims += [Claim(pruned, whole, margin=MARGIN), Claim(whole, pruned, "cpu_seconds")]
    return Experiment(arms, claims, ["cpu_seconds"])


def rejection() -> Experiment:
    names = ["grpo", "raft", "raft_pp", "reinforce", "reinforce_rej", "dr_grpo"]
    arms = {name: Arm(preset(name)) for name in names}
    # What Minimal-RL calls REINFORCE: rewards of -1 and 1, with no baseline.
    arms["reinforce_rej, all groups"] = Arm(preset("reinforce_rej") | {"algorithm.select": "all"})
    claims = [
        Claim("raft_pp", "raft"),
        *(
            Claim(name, "grpo", margin=MARGIN)
            for name in ["raft_pp", "reinforce", "reinforce_rej", "dr_grpo"]
        ),
        Claim("grpo", "raft_pp", "entropy"),
        Claim("reinforce_rej", "reinforce_rej, all groups"),
        Claim("grpo", "dr_grpo", "reply_tokens"),
    ]
    return Experiment(arms, claims, ["reply_tokens", "cpu_seconds"])


def off_policy(schedule: Settings, *more_claims: Claim) -> Experiment:
    """Rates are chosen on-policy, where the presets in `gated` have the very gradient of `reinforce`."""
    reinforce = preset("reinforce") | SMALL_BATCHES
    gated = ["rec_one_side_nois", "rec_one_side_is", "rec_two_side_nois", "rec_ring_nois", "opmd"]
    reshaped = ["rec_grpo", "asymre", "red_drop", "red_weight"]
    wide_clip = {"algorithm": "rec_one_side_nois", "algorithm.clip_low": 0.6, "algorithm.clip_high": 2.0}
    arms = {
        "reinforce, on-policy": Arm(reinforce),
        "reinforce": Arm(reinforce, schedule),
        **{name: Arm(reinforce, {"algorithm": name, **schedule}) for name in gated},
        "rec_one_side_nois, wide": Arm(reinforce, {**wide_clip, **schedule}),
        **{name: Arm(preset(name) | SMALL_BATCHES, schedule) for name in reshaped},
        # The plainest remedy is a learning rate that is chosen under this very schedule.
        **{
            f"{name}, retuned": Arm(preset(name) | SMALL_BATCHES | schedule)
            for name in ["reinforce", "rec_one_side_nois"]
        },
    }
    claims = [
        Claim("reinforce", "reinforce, on-policy", "worst_fall"),
        *(Claim(name, "reinforce") for name in gated + reshaped),
        Claim("rec_one_side_nois, retuned", "reinforce, retuned"),
        Claim("rec_one_side_nois", "rec_grpo", margin=MARGIN),
        Claim("rec_one_side_nois", "rec_one_side_is", margin=MARGIN),
        Claim("rec_one_side_nois, wide", "rec_one_side_nois"),
        *more_claims,
    ]
    return Experiment(arms, claims, ["clipped_share"])


def credit() -> Experiment:
    arms = {name: Arm(GAME | {"algorithm": name}) for name in ["naive_grpo", "step_grpo", "gigpo"]}
    claims = [
        Claim("gigpo", "naive_grpo"),
        Claim("gigpo", "step_grpo"),
        Claim("naive_grpo", "step_grpo", margin=MARGIN),
    ]
    return Experiment(arms, claims, ["turns", "no_signal_share"])


def chain() -> Experiment:
    """An episode of the chain is three replies, so one agent gets as many replies, or as many episodes."""
    a_third = {
        name: ROLES_LEARNT.settings[name] // 3 for name in ["rollout.prompts", "optimizer.minibatch_rows"]
    }
    agents = {
        "one agent, as many replies": Arm(ROLES_LEARNT),
        "one agent, as many episodes": Arm(ROLES_LEARNT | a_third),
    }
    roles = ROLES_LEARNT | {"workflow.roles": ROLES, "rollout.prompts": a_third["rollout.prompts"]}
    claims = [
        *(Claim("three roles", agent, measure) for measure in ["accuracy", "gain"] for agent in agents),
        *(Claim(agent, "three roles", "worst_fall") for agent in agents),
    ]
    return Experiment({"three roles": Arm(roles), **agents}, claims, ["gain", "cpu_seconds"])


def max_staleness() -> Experiment:
    """Single replies hardly outlast a step. The game's episodes do, when 16 steps' worth are running."""
    puzzles = preset("grpo") | SMALL_BATCHES
    game = GAME | {"algorithm": "naive_grpo"}
    crowded = {"workflow.episodes_per_worker": 16 * GAME.settings["workflow.episodes_per_worker"]}
    arms = {
        "puzzles, 0": Arm(puzzles),
        "puzzles, 4": Arm(puzzles, {"sync.max_staleness": 4}),
        "game, 0": Arm(game),
        **{f"game, {steps}": Arm(game, {"sync.max_staleness": steps, **crowded}) for steps in [4, 16]},
    }
    claims = [
        Claim("puzzles, 4", "puzzles, 0", margin=MARGIN),
        *(Claim(f"game, {steps}", "game, 0", margin=MARGIN) for steps in [4, 16]),
    ]
    return Experiment(arms, claims, ["staleness", "seconds"])


def every_preset(names: list[str]) -> Experiment:
    """Each makes the same updates, of as many samples. What it draws for them is part of its cost."""
    needs: dict[str, Settings] = {"sft": {"rollout.prompts": SAMPLES}, "distill": {"teacher": TEACHER}}
    # Other experiments make the same runs of these, but times compare only between runs made side by side.
    # Stating a default gives them a key of their own here.
    run_elsewhere = ["grpo", "bnpo", "dr_grpo", "reinforce", "reinforce_rej", "raft", "raft_pp"]
    own_key: dict[str, Settings] = {name: {"report_to": []} for name in run_elsewhere}
    arms = {name: Arm(preset(name) | needs.get(name, {}), own_key.get(name, {})) for name in names}
    return Experiment(arms, measures=["samples", "cpu_seconds"], seeds=range(3), has_deciding_seeds=False)


EXPERIMENTS = {
    "median": median({}),
    "median_graded": median(GRADED),
    "ties": ties(),
    "pruning": pruning(),
    "rejection": rejection(),
    "interval": off_policy({"sync.interval": 20}),
    "lag": off_policy({"sync.offset": 10}),
    "offline": off_policy(
        {"sync.interval": SMALL_BATCHES["steps"]},
        Claim("rec_one_side_nois, wide", "rec_one_side_nois", "worst_fall"),
    ),
    "credit": credit(),
    "chain": chain(),
    "max_staleness": max_staleness(),
}
