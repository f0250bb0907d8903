"""Under real chat templates, a supervised turn has transformers' prompt, and the reply that TRL marks."""

import contextlib
import json
import re
import shutil
from importlib.resources import files

import pytest
from driver import TINY_MODELS, cohort
from jinja2 import TemplateError
from test_templates import TOOL_USE, TOOLS, edit, without_weights
from transformers import AutoTokenizer

FOLDER = files("trl") / "chat_templates"
# TRL's templates for the families that Cohort runs, each with the end tokens that its models list.
END_TOKENS = {
    r"deepseek_r1_distill": ["<\uff5cend▁of▁sentence\uff5c>"],
    r"gemma3": ["<end_of_turn>", "<eos>"],
    r"llama3": ["<|eot_id|>", "<|eom_id|>"],
    r"mistral(_v\d)?(_training)?\.": ["</s>"],
    r"phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    r"phi4(_training)?\.": ["<|im_end|>", "<|endoftext|>"],
    r"qwen2(?!.*(vl|base))|qwen3(?!_vl)|smollm2": ["<|im_end|>", "<|endoftext|>"],
    # Base models do not list the token that ends their template's turns.
    r"qwen2.*base": ["<|endoftext|>"],
}
TEMPLATES = {
    path.name: tokens
    for path in sorted(FOLDER.iterdir(), key=lambda path: path.name)
    for pattern, tokens in END_TOKENS.items()
    if re.match(pattern, path.name)
}
SPECIAL = r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|</?s>|\[/?[A-Z_]{4,}\]"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


CHAT = [
    said("user", "Is it warm in Köln?"),
    said("assistant", "Yes, 21 °C."),
    said("user", "Why?"),
    said("assistant", "It is May.\n\nThe sun shines."),
]
THINKING = [
    said("user", "Is it warm?"),
    said("assistant", "<think>\nFirst thought.\n</think>\n\nYes."),
    said("user", "Why?"),
    said("assistant", "<think>\nSecond thought.\n</think>\n\nIt is May."),
]
THINKING_APART = [said("user", "Is it warm?"), said("assistant", "Yes.", reasoning_content="A thought.")]
ROWS = [
    {"messages": CHAT},
    {"messages": THINKING},
    {"messages": THINKING_APART},
    {"messages": [said("system", "Be brief."), *CHAT]},
    {"messages": [*TOOL_USE, said("assistant", "It is 21 degrees.")], "tools": TOOLS},
]


def previewed_turns(model, row, folder):
    """Each trained stretch of the row, after all the text before it."""
    (folder / "row.jsonl").write_text(json.dumps(row))
    shown = cohort("train", "algorithm=sft", f"model={model}", f"data.train={folder}/row.jsonl", "--preview")
    turns = []
    for passage in re.split(r"^Example .*\n", shown, flags=re.MULTILINE):
        text = ""
        for kind, quoted in re.findall(r"^(Read|Trained) .*\n((?:  \| .*\n)+)", passage, flags=re.MULTILINE):
            stretch = "\n".join(line[4:] for line in quoted[:-1].split("\n"))
            if kind == "Trained":
                turns.append((text, stretch))
            text += stretch
    return turns


def marked_reply(tokenizer, template, messages, tools):
    """What a template with `{% generation %}` marks in the last message."""
    options = {"tools": tools, "chat_template": template}
    whole = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
    mask = "".join(map(str, whole["assistant_masks"]))
    last = list(re.finditer("1+", mask))[-1]
    return tokenizer.decode(whole["input_ids"][last.start() : last.end()])


def check_row(model, tokenizer, row, folder, ends, marking=None):
    messages = row["messages"]
    tools = row.get("tools")
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [
        tokenizer.apply_chat_template(messages[:at], tools=tools, add_generation_prompt=True, tokenize=False)
        for at in replies
    ]
    tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    turns = previewed_turns(model, row, folder)
    assert [prompt for prompt, _ in turns] == prompts
    for at, (prompt, reply) in zip(replies, turns, strict=True):
        message = messages[at]
        words = [*re.split(r"\s*</?think>\s*", message["content"]), message.get("reasoning_content", "")]
        assert all(reply.count(part) == 1 for part in words if part), reply
        assert ("Köln" in reply) == ("tool_calls" in message)
        assert len(re.findall("|".join(map(re.escape, ends)), reply)) == 1
        assert reply.endswith(tuple(ends))
        turn = prompt[prompt.rindex(messages[at - 1]["content"]) :] + reply
        assert turn.count("<think>") == turn.count("</think>") <= 1, turn
        if marking and "thought" not in json.dumps(message):
            marked = marked_reply(tokenizer, marking, messages[: at + 1], tools)
            # Phi's templates close a finished conversation with a token that no reply reaches.
            marked = re.sub(r"(<\|end\|>)\n?<\|endoftext\|>$", r"\1", marked)
            without_thinking = [text.split("</think>")[-1].strip() for text in (reply, marked)]
            assert without_thinking[0] == without_thinking[1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_template_has_the_right_tokens_trained(name, tmp_path):
    template = (FOLDER / name).read_text()
    model = shutil.copytree(TINY_MODELS / "llama", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template
    tokenizer.add_special_tokens(
        {"extra_special_tokens": sorted({*re.findall(SPECIAL, template), *TEMPLATES[name]})}
    )
    tokenizer.eos_token = TEMPLATES[name][0]
    tokenizer.save_pretrained(model)
    edit(model / "config.json", vocab_size=len(tokenizer), max_position_embeddings=16384)
    edit(model / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(TEMPLATES[name]))

    twin = FOLDER / re.sub(r"(_training)?\.jinja", "_training.jinja", name)
    marking = twin.read_text() if twin.is_file() else None
    ends = ["<|im_end|>"] if "base" in name else TEMPLATES[name]
    # A template with no place for tools is given Cohort's, which transformers does not have here.
    # Phi-4-mini's has 'tools' only as a key of a message.
    rows = [row for row in ROWS if "tools" not in row or re.search(r"(?<!')\btools\b", template)]
    # Thinking is refused where the prompt closes the think block.
    rows = [row for row in rows if "nothink" not in name or "thought" not in json.dumps(row)]
    checked = 0
    for row in rows:
        with contextlib.suppress(TemplateError):
            check_row(model, tokenizer, row, tmp_path, ends, marking)
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize(
    "name",
    [
        "allenai/OLMo-2-0425-1B-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-3.3-2b-instruct",
    ],
)
def test_a_real_tokenizer_has_the_right_tokens_trained(name, tmp_path):
    model = without_weights(name, tmp_path)
    # A preview reads no weights, but looks whether a tied model stores its output layer.
    edit(model / "config.json", tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for row in ROWS[:-1]:
        check_row(model, tokenizer, row, tmp_path, [tokenizer.eos_token])
