"""Write the files beside this one with pyarrow and transformers, which the tests compare Cohort with."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
MODELS = HERE.parents[3] / "fixtures" / "models"

# The constructs that published templates lean on.
DEMANDING_TEMPLATE = """\
{% set state = namespace(last=-1) %}
{% if tools %}
    {% for tool in tools %}
{{ tool | tojson }}
{{ tool | tojson(indent=4) }}
    {% endfor %}
{% endif %}
{% for message in messages[::-1] %}
    {% if message.role == 'user' %}{% set state.last = messages | length - loop.index %}{% break %}{% endif %}
{% endfor %}
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %}
{{ message.content.split('</think>')[-1].lstrip('\\n') }}
        {%- endgeneration %}
        {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {% else %}
{{ message['role'].upper() }} {{ loop.index0 == state.last }}: {{ message.content | trim }}{{ eos_token }}
    {% endif %}
{% endfor %}
{{ documents is none }} {{ documents is iterable }} {{ bos_token is defined }}
"""
TOOL = {
    "name": "it's <é>",
    "step": 1e-6,
    "large": 1e22,
    "one": 1.0,
    "none": None,
    "empty": {},
    "list": [1, [True]],
}
CONVERSATION = [
    {"role": "system", "content": "Mind the units."},
    {"role": "user", "content": " Is 3 < 4?\n"},
    {
        "role": "assistant",
        "content": "<think>Yes.</think>\nChecking.",
        "tool_calls": [{"function": {"name": "less", "arguments": {"b": 4, "a": 3}}}],
    },
    {"role": "user", "content": "And  2 ≥ 5? 🙂"},
]


def prompt_cases() -> list[dict[str, Any]]:
    cases: list[dict[str, Any]] = []
    for model in ("llama", "qwen2", "qwen3"):
        cases += [
            {"model": model, "prompt": "What is the sum of  2 and 30?"},
            {"model": model, "prompt": "naïve <|turn|> text", "chat": False},
            {
                "model": model,
                "prompt": "Why?",
                "system": "Answer briefly.",
                "kwargs": {"enable_thinking": False},
            },
            {"model": model, "prompt": CONVERSATION, "system": "Unused: the prompt has its own."},
            {
                "model": model,
                "prompt": CONVERSATION,
                "template": DEMANDING_TEMPLATE,
                "kwargs": {"tools": [TOOL]},
            },
        ]
    for case in cases:
        tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(MODELS / case["model"])
        messages = case["prompt"]
        if isinstance(messages, str):
            system = [{"role": "system", "content": case["system"]}] if "system" in case else []
            messages = [*system, {"role": "user", "content": messages}]
        if case.get("chat", True):
            options = {
                "chat_template": case.get("template"),
                "add_generation_prompt": True,
                **case.get("kwargs", {}),
            }
            case["text"] = tokenizer.apply_chat_template(messages, tokenize=False, **options)
            case["ids"] = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        else:
            case["text"], case["ids"] = case["prompt"], tokenizer(case["prompt"])["input_ids"]
        case["decoded"] = tokenizer.decode(case["ids"], skip_special_tokens=True)
    return cases


def write_parquet() -> None:
    nested = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"What is {n} + 1?"}],
            "reward_model": {"ground_truth": str(n + 1), "style": "rule"},
            "extra_info": {"answer": f"Add one. #### {n + 1}", "index": n},
        }
        for n in range(5)
    ]
    for codec in ("snappy", "zstd", "gzip", "brotli"):
        pq.write_table(
            pa.Table.from_pylist(nested),
            HERE / f"nested-{codec}.parquet",
            compression=codec,
            row_group_size=3,
        )
    floats = {"question": pa.array([b"A tenth?", b"Seven?"]), "answer": pa.array([0.1, 7], pa.float32())}
    pq.write_table(pa.table(floats), HERE / "floats.parquet")
    pq.write_table(pa.table({"question": ["x" * (17 << 20)]}), HERE / "huge-row.parquet", compression="zstd")
    deep = pa.array([1])
    for _ in range(2000):
        deep = pa.StructArray.from_arrays([deep], ["a"])
    pq.write_table(pa.table({"question": deep}), HERE / "deep.parquet", store_schema=False)


def write_arrow() -> None:
    """The stream has two batches."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {n} + 1?"}],
            "answer": n + 1,
            "tags": ["é"] * n or None,
        }
        for n in range(3)
    ]
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(HERE / "nested.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


if __name__ == "__main__":
    lines = [json.dumps(case, ensure_ascii=False) + "\n" for case in prompt_cases()]
    (HERE / "prompts.jsonl").write_text("".join(lines), encoding="utf-8")
    write_parquet()
    write_arrow()
