"""With tools and environments, a greedy model has the same episodes under TRL and `cohort.trl`."""

import sqlite3

import peft
import pytest
import tokenizers
import transformers
import trl
from datasets import Dataset
from tool_caller import TEMPLATE, demonstration

import cohort
import cohort.trl

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")


def halve(number: int) -> int:
    """Halves a number.

    Args:
        number: An even one.
    """
    if number % 2:
        raise ValueError("odd")
    return number // 2


class Shop:
    def __init__(self):
        # Only the thread that opened it can use it.
        self.stock = sqlite3.connect(":memory:")

    def reset(self, price, **_):
        self.price = price
        self.spent = 0
        return " now"

    def buy(self, count: int) -> str:
        """Buys some.

        Args:
            count: How many.
        """
        (self.spent,) = self.stock.execute("select ? * ?", (count, self.price)).fetchone()
        return "bought"

    def get_reward(self):
        return self.spent


class Lamp:
    def reset(self, **_):
        self.is_on = False

    async def switch(self, is_on: bool) -> str:
        """Switches it.

        Args:
            is_on: Its new state.
        """
        self.is_on = is_on
        return "switched"

    async def get_reward(self):
        return 7 * self.is_on


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    shop = Shop()
    shop.reset(1)
    rows = [
        demonstration("Halve 8", halve, {"number": 8}, "It is 4"),
        demonstration("Halve 7", halve, {"number": 7}, "I cannot"),
        demonstration("Buy now", shop.buy, {"count": 3}, "Done"),
        demonstration("Light", Lamp().switch, {"is_on": True}, "Done"),
    ]
    rows[-1]["messages"][2]["content"] = "switched"
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([str(rows), TEMPLATE] * 2, 700, special_tokens=["<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    settings = {
        "init": "random",
        "algorithm": "sft",
        "precision": "f32",
        "optimizer": {"lr": 6e-3},
        "steps": 200,
    }
    return str(cohort.train(model=folder, data=rows, output=folder / "run", **settings).model)


def test_an_adapter_is_saved_with_the_tokenizer_that_the_run_left_alone(model, tmp_path):
    args = cohort.trl.SFTConfig(tmp_path, max_steps=1)
    rows = [{"text": "Halve 8"}]
    earlier_model = tmp_path / "saved/model.safetensors"
    earlier_model.parent.mkdir()
    earlier_model.touch()
    for given in (None, transformers.AutoTokenizer.from_pretrained(model)):
        trainer = cohort.trl.SFTTrainer(model, args, None, rows, None, given, peft_config=peft.LoraConfig())
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == TEMPLATE
        assert trainer.processing_class.chat_template == TEMPLATE
        assert earlier_model.exists()


def task(question, **columns):
    return {"prompt": [{"role": "user", "content": question}], **columns}


CASES = {
    "functions": ({"tools": [halve]}, [task("Halve 8"), task("Halve 7")], ["4", "{'error': 'odd'}"]),
    "an environment": (
        {"environment_factory": Shop},
        [task("Buy", price=2), task("Buy", price=5)],
        ["bought"],
    ),
    "several environments": (
        {"environment_factory": {"shop": lambda: Shop(), "lamp": Lamp}},
        [task("Buy", price=2, environment="shop"), task("Light", price=0, environment="lamp")],
        ["bought", "switched"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rewards_see_the_episodes_that_they_see_under_trl(case, model, tmp_path):
    arguments, tasks, results = CASES[case]
    seen = {trl: [], cohort.trl: []}
    logs = {}
    for api, episodes in seen.items():

        def note(prompts, completions, environments=None, episodes=episodes, **_):
            kinds = [type(one) for one in environments or completions]
            episodes += zip(prompts, completions, kinds, strict=True)
            return [len(completion) for completion in completions]

        options = {"top_k": 1, "shuffle_dataset": False, "max_completion_length": 100, "learning_rate": 0}
        options |= {
            "num_generations": 2,
            "per_device_train_batch_size": 4,
            "max_steps": 2,
            "logging_steps": 1,
        }
        args = api.GRPOConfig(tmp_path / api.__name__, bf16=False, use_cpu=True, disable_tqdm=True, **options)
        trainer = api.GRPOTrainer(model, note, args, Dataset.from_list(tasks), **arguments)
        trainer.train()
        logs[api] = {
            name: value
            for name, value in trainer.state.log_history[1].items()
            if name.startswith(("reward", "tools"))
        }
    assert list(dict.fromkeys(completion[1]["content"] for _, completion, _ in seen[trl])) == results
    assert seen[cohort.trl] == seen[trl]
    assert logs[cohort.trl] == pytest.approx(logs[trl])
