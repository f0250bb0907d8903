"""Cohort gives the model the ids that transformers would, with real templates and every tokenizer file."""

import contextlib
import json
import re
import shutil
import subprocess
from importlib.resources import files

import openai
import pytest
from driver import BINARY, TINY_MODELS, answers, train
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

# A template that ends in `_training` differs from its original only in how it marks and keeps replies.
TEMPLATES = sorted(
    (
        path
        for path in (files("trl") / "chat_templates").iterdir()
        if re.search(r"(?<!_training)\.jinja$", path.name)
    ),
    key=lambda path: path.name,
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Où?"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": PARAMETERS}}
]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
QUESTION = {"role": "user", "content": "Is it <warm> in Köln?"}
CONVERSATIONS = [
    [QUESTION],
    [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "<think>\nIt is May.\n</think>\n\nYes."},
        {"role": "user", "content": "Why?"},
    ],
]
TOOL_USE = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "21"},
]
AGENT = f"""
import openai

def run(task, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    for messages in ({TOOL_USE[:1]}, {TOOL_USE}):
        client.chat.completions.create(model="policy", messages=messages, tools={TOOLS})
    return 1.0
"""


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(TINY_MODELS / "llama", tmp_path / "model")
    edit(folder / "config.json", max_position_embeddings=16384)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def without_weights(name, tmp_path):
    """A copy of a hub model's config and tokenizer."""
    try:
        folder = snapshot_download(name, allow_patterns=["*config.json", "*token*.json", "*.jinja"])
    except OSError as error:
        pytest.skip(f"{name} is out of reach: {error}")
    return shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))


def expected_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def prompt_ids(model, prompts, *settings):
    lines = [{"prompt": prompt} for prompt in prompts]
    replies = answers(lines, "generate", f"model={model}", "rollout.max_tokens=1", "threads=1", *settings)
    return [reply["prompt_ids"] for reply in replies]


@contextlib.contextmanager
def client_of(model):
    command = [BINARY, "serve", f"model={model}", "threads=1", "memory=1GB", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            yield openai.OpenAI(base_url=url, api_key="none")
        finally:
            server.kill()


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.name)
def test_a_real_template_gives_the_same_ids(template, model):
    (model / "chat_template.jinja").write_text(template.read_text())
    tokenizer = AutoTokenizer.from_pretrained(model)
    # As a setting, the tools reach the template just as a request's do.
    options = (
        {"enable_thinking": False, "tools": TOOLS} if re.search(r"\btools\b", template.read_text()) else {}
    )
    compared = 0
    for conversations, kwargs in [(CONVERSATIONS, {}), ([*CONVERSATIONS, TOOL_USE], options)]:
        accepted = []
        for messages in conversations:
            with contextlib.suppress(TemplateError, TypeError):
                accepted.append((messages, expected_ids(tokenizer, messages, **kwargs)))
        found = prompt_ids(
            model, [messages for messages, _ in accepted], f"chat_template_kwargs={json.dumps(kwargs)}"
        )
        for ids, (_, expected) in zip(found, accepted, strict=True):
            assert tokenizer.decode(ids) == tokenizer.decode(expected)
            assert ids == expected
            compared += 1
    if not compared:
        pytest.skip("transformers refuses text messages with this template")


@pytest.mark.parametrize(
    "name",
    ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"],
)
def test_a_family_gives_the_same_ids_with_its_real_tokenizer(name, tmp_path):
    model = without_weights(name, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, **tiny)).save_pretrained(model)
    for kwargs in [{}, {"enable_thinking": False, "thinking": True}]:
        found = prompt_ids(model, CONVERSATIONS, f"chat_template_kwargs={json.dumps(kwargs)}")
        assert found == [expected_ids(tokenizer, messages, **kwargs) for messages in CONVERSATIONS]


def test_granite_with_experts_gives_the_same_ids_with_its_real_tokenizer(tmp_path):
    model = without_weights("ibm-granite/granite-3.1-1b-a400m-instruct", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=None, **tiny)
    AutoModelForCausalLM.from_config(config).save_pretrained(model)
    conversations = [*CONVERSATIONS, TOOL_USE]
    cited = {"documents": [{"text": "It is May."}], "controls": {"citations": True}}
    for kwargs in [{}, {"tools": TOOLS}, cited]:
        found = prompt_ids(model, conversations, f"chat_template_kwargs={json.dumps(kwargs)}")
        assert found == [expected_ids(tokenizer, messages, **kwargs) for messages in conversations]


def listed(content, **switches):
    return {
        "content": content,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": False,
    } | switches


@pytest.mark.parametrize(
    "edits",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"292": listed("<b>"), "291": listed("<a>", lstrip=True)}
            }
        },
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"289": listed("<|turn|>", rstrip=True, special=True)}
            }
        },
        {"tokenizer_config.json": {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"}},
        {"tokenizer_config.json": {"extra_special_tokens": ["<b>"], "unk_token": "<a>"}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<b>"}, "audio_token": "<c>"}},
        {"added_tokens.json": {"<a>": 292, "<b>": 291}},
        {"special_tokens_map.json": {"additional_special_tokens": ["<a>"], "pad_token": listed("<b>")}},
        {"tokenizer_config.json": {"added_tokens_decoder": {}}, "added_tokens.json": {"<a>": 291}},
    ],
    ids=json.dumps,
)
def test_tokens_declared_beside_the_tokenizer_get_the_same_ids(edits, tmp_path):
    # Its output layer has rows to spare, as Qwen's have.
    model = shutil.copytree(TINY_MODELS / "qwen2", tmp_path / "model")
    for name, changes in edits.items():
        edit(model / name, **changes)
    text = "x <a> y <b> z <c> <|turn|> w"
    # The class that its config names. AutoTokenizer would put Qwen's own tokens first.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    assert prompt_ids(model, [text], "data.chat=false") == [tokenizer(text)["input_ids"]]


def test_a_request_has_its_own_template_options_and_the_template_for_tools(model):
    templates = {
        "default": "{{ messages[0].content * repeats }}",
        "tool_use": "{{ tools | tojson }}{{ repeats }}",
    }
    edit(
        model / "tokenizer_config.json",
        chat_template=[{"name": k, "template": v} for k, v in templates.items()],
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    with client_of(model) as client:
        for tools in ({}, {"tools": TOOLS}):
            options = {"chat_template_kwargs": {"repeats": 3}}
            reply = client.chat.completions.create(
                model="m", messages=[QUESTION], max_tokens=1, extra_body=options, **tools
            )
            assert reply.usage.prompt_tokens == len(expected_ids(tokenizer, [QUESTION], repeats=3, **tools))


@pytest.mark.parametrize("saved", ["model", "adapter"])
def test_a_saved_model_gives_transformers_the_tool_prompt_that_it_was_trained_on(saved, model, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    settings = ["data.train=builtin:arithmetic", "steps=1", "rollout.prompts=1", "rollout.group_size=2"]
    agent = [f"workflow.agent={tmp_path}/agent.py:run", "workflow.workers=1", "workflow.timeout=300"]
    run = train(tmp_path, f"model={model}", "lora.rank=1", "rollout.max_tokens=1", *settings, *agent)
    tokenizer = AutoTokenizer.from_pretrained(run.folder / saved)
    trained_on = [row["prompt_ids"] for row in run.rollouts(1)[:2]]
    assert trained_on == [
        expected_ids(tokenizer, messages, tools=TOOLS) for messages in (TOOL_USE[:1], TOOL_USE)
    ]
    assert "weather" in tokenizer.decode(trained_on[0])
    assert expected_ids(tokenizer, [QUESTION]) == expected_ids(
        AutoTokenizer.from_pretrained(model), [QUESTION]
    )
