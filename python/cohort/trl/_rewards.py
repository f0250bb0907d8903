"""A script's rewards, called as TRL calls them: in order, on a whole step, with the rows' own values."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cohort._binary import Error
from cohort._caller import Caller
from cohort._settings import name_of, register
from cohort._shims import Function, shared_loop
from cohort.trl._config import GRPOConfig
from cohort.trl._options import as_dict

Keywords = dict[str, Any]
Values = list[float | None]


@dataclass(frozen=True)
class Reward:
    name: str
    function: Function
    weight: float = 1


def rewards_of(reward_funcs: Any, tokenizers: Any, args: GRPOConfig) -> list[Reward]:
    given = as_list(reward_funcs)
    weights = [1.0] * len(given) if args.reward_weights is None else list(args.reward_weights)
    tokenizers = as_list(tokenizers) or [None] * len(given)
    for name, values in {"reward_weights": weights, "reward_processing_classes": tokenizers}.items():
        if len(values) != len(given):
            raise Error(f"{name} has {len(values)} entries, but there are {len(given)} rewards")
    rewards = []
    for one, weight, tokenizer in zip(given, weights, tokenizers, strict=True):
        if isinstance(one, str) or hasattr(one, "named_parameters"):
            model = RewardModel(one, tokenizer, args)
            rewards.append(Reward(model.name, model, weight))
        elif callable(one):
            rewards.append(Reward(name_of(one), one, weight))
        else:
            raise Error(f"a reward is a function, a model or a model's name, not {type(one).__name__}")
    return rewards


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class RewardModel:
    """A sequence classifier with one output. PyTorch runs it, in this process."""

    def __init__(self, model: Any, tokenizer: Any, args: GRPOConfig) -> None:
        import transformers

        if isinstance(model, str):
            loading = as_dict(args.model_init_kwargs)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                model, num_labels=1, **loading
            )
        self.model = model.eval()
        self.name = model.config.name_or_path.rstrip("/").rpartition("/")[2] or type(model).__name__
        self.tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(model.config.name_or_path)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        # It reads its verdict at the last token that is no padding.
        model.config.pad_token_id = self.tokenizer.pad_token_id
        self.template_options = as_dict(args.chat_template_kwargs)
        self.batch_size = args.per_device_train_batch_size

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        import torch

        texts = [
            self.render(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)
        ]
        scores = []
        for start in range(0, len(texts), self.batch_size):
            batch = texts[start : start + self.batch_size]
            tokens = self.tokenizer(
                batch, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt"
            )
            with torch.inference_mode():
                scores += self.model(**tokens.to(self.model.device)).logits[:, 0].tolist()
        return scores

    def render(self, whole: Any) -> Any:
        if isinstance(whole, str):
            return whole
        return self.tokenizer.apply_chat_template(whole, tokenize=False, **self.template_options)


class Panel:
    """The trainer asks for each reward by itself, in any order. The first request computes all."""

    def __init__(
        self, rewards: Sequence[Reward], caller: Caller, complete: Callable[[Keywords], Keywords]
    ) -> None:
        """`complete` turns what the trainer offers into what TRL would pass."""
        self.rewards = rewards
        self.caller = caller
        self.complete = complete
        self.unclaimed: dict[str, dict[int, Values]] = {}
        self.setting = [
            {
                "use": register(caller, reward.name, self.member(position)),
                "name": reward.name,
                "weight": reward.weight,
                "batch": "step",
            }
            for position, reward in enumerate(rewards)
        ]

    def member(self, position: int) -> Function:
        def score(completions: list[Any], **offered: Any) -> Values:
            offered["completions"] = completions
            return self.caller.on_own_thread(lambda: self.claim(position, offered)).result()

        return score

    def claim(self, position: int, offered: Keywords) -> Values:
        # With several GPUs, each has a batch of its own.
        batch = repr([offered["row"], offered["completion_ids"]])
        if position not in self.unclaimed.get(batch, {}):
            self.unclaimed[batch] = dict(enumerate(self.score_all(self.complete(offered))))
        return self.unclaimed[batch].pop(position)

    def score_all(self, keywords: Keywords) -> list[Values]:
        results = [reward.function(**keywords) for reward in self.rewards]
        if any(map(inspect.isawaitable, results)):
            waiting = asyncio.run_coroutine_threadsafe(settle_all(results), shared_loop())
            try:
                results = waiting.result()
            finally:
                waiting.cancel()
        count = len(keywords["completions"])
        return [
            checked(result, reward.name, count) for result, reward in zip(results, self.rewards, strict=True)
        ]


async def settle_all(results: list[Any]) -> list[Any]:
    async def settle(result: Any) -> Any:
        return await result if isinstance(result, Awaitable) else result

    return await asyncio.gather(*map(settle, results))


def checked(result: Any, name: str, count: int) -> Values:
    """As in TRL, NaN is no opinion."""
    is_list = hasattr(result, "__iter__") and not isinstance(result, str | Mapping)
    values = list(result) if is_list else []
    if len(values) != count:
        found = f"{len(values)} rewards" if is_list else type(result).__name__
        raise Error(
            f"the reward `{name}` returned {found}, not a list with one for each of {count} completions"
        )
    for value in values:
        if value is not None and not hasattr(value, "__float__"):
            raise Error(f"the reward `{name}` returned {value!r} for a completion, not a number or None")
    return [None if value is None or value != value else float(value) for value in values]
