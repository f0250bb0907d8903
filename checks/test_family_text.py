"""The tool calls, tokenizers and processors of Qwen3.5, Gemma 3 and Phi, on models of Llama's shape."""

import json
import string

import pytest
from driver import cohort, train
from parrot import write_parrot
from test_templates import CONVERSATIONS, QUESTION, TOOLS, client_of, edit, expected_ids, prompt_ids
from test_tools import ONE_GROUP, in_xml, template
from test_trained_tokens import previewed_turns
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from trl.chat_template_utils import add_response_schema

from cohort.trl import GRPOConfig, GRPOTrainer

TYPES = {
    "code": {"type": "string"},
    "word": {"type": "string"},
    "lines": {"type": "string"},
    "count": {"type": "integer"},
    "step": {"type": "number"},
    "exact": {"type": "boolean"},
    "items": {"type": "array"},
    "place": {"type": "object"},
    "note": {"type": "string", "nullable": True},
}
ARGUMENTS = {
    "code": "007",
    "word": "true",
    "lines": "if a < b:\n\n    é()",
    "count": -3,
    "step": 1e-7,
    "exact": False,
    "items": [1, "ö", None],
    "place": {"x": 1.0},
    "note": None,
}
FILE = {
    "type": "function",
    "function": {"name": "file", "parameters": {"type": "object", "properties": TYPES}},
}
CALLS = [{"name": "file", "arguments": ARGUMENTS}, {"name": "file", "arguments": {}}]
FILING = {
    "role": "assistant",
    "reasoning_content": f"Not {in_xml('burn')}",
    "content": "Wait.",
    "tool_calls": [{"type": "function", "function": call} for call in CALLS],
}
RESULTS = [{"role": "tool", "content": "Filed."}, {"role": "tool", "content": "Empty."}]
THINKING = {"enable_thinking": True}
AGENT = f"""
import openai

def run(task, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{QUESTION}]
    reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
    client.chat.completions.create(model="m", messages=[*messages, reply, *NEXT], tools=TOOLS)
    return 1.0
"""


def filing_parrot(name, folder):
    """It says what the template writes for FILING, in the think block that the prompt opens."""
    tokenizer = AutoTokenizer.from_pretrained(write_parrot(folder, "?", template(name), "<|im_end|>"))
    whole = tokenizer.apply_chat_template([QUESTION, FILING], tokenize=False)
    reply = whole.partition("assistant\n<think>\n")[2].removesuffix("<|im_end|>\n")
    return write_parrot(folder, reply, template(name), "<|im_end|>")


def turns_of_agent(model, tools, following, tmp_path):
    (tmp_path / "agent.py").write_text(f"TOOLS = {tools}\nNEXT = {following}\n{AGENT}")
    agent = [f"workflow.agent={tmp_path}/agent.py:run", "workflow.workers=1", "workflow.timeout=300"]
    run = train(tmp_path, f"model={model}", "data.train=builtin:arithmetic", *agent, *ONE_GROUP)
    return run.rollouts(1)[:2]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_the_openai_client_gets_the_calls_that_transformers_reads(name, tmp_path):
    model = filing_parrot(name, tmp_path / "model")
    tokenizer = add_response_schema(AutoTokenizer.from_pretrained(model))
    options = {"model": "m", "tools": [FILE], "extra_body": {"chat_template_kwargs": THINKING}}
    with client_of(model) as client:
        whole = client.chat.completions.create(messages=[QUESTION], logprobs=True, **options).choices[0]
        chunks = client.chat.completions.create(messages=[QUESTION], stream=True, **options)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        later = client.chat.completions.create(messages=[QUESTION, whole.message, *RESULTS], **options)

    def read(calls):
        return [
            {"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls
        ]

    text = "".join(token.token for token in whole.logprobs.content)
    prompt = tokenizer.decode(expected_ids(tokenizer, [QUESTION], tools=[FILE], **THINKING))
    parsed = tokenizer.parse_response(text, prefix=prompt, tools=[FILE])
    assert read(whole.message.tool_calls) == CALLS == [call["function"] for call in parsed["tool_calls"]]
    assert read(call for delta in deltas for call in delta.tool_calls or []) == CALLS
    assert whole.message.content == "".join(delta.content or "" for delta in deltas) == "Wait."
    assert whole.message.reasoning_content == FILING["reasoning_content"]
    expected = expected_ids(tokenizer, [QUESTION, FILING, *RESULTS], tools=[FILE], **THINKING)
    assert later.usage.prompt_tokens == len(expected)


def test_an_agent_that_sends_calls_back_shares_its_history(tmp_path):
    model = filing_parrot("qwen3_5_think", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    # The reply becomes a token that no merge leads to, so only the sampled ids can have it.
    core = json.loads((model / "tokenizer.json").read_text())
    reply = core["added_tokens"].pop()
    core["model"]["vocab"] |= {token["content"]: token["id"] for token in core["added_tokens"]}
    core["model"]["vocab"]["".join(map(bytes_to_unicode().get, reply["content"].encode()))] = reply["id"]
    edit(model / "tokenizer.json", **core)
    _, second = turns_of_agent(model, [FILE], RESULTS, tmp_path)
    assert reply["id"] in second["prompt_ids"]
    assert second["prompt_ids"] == expected_ids(tokenizer, [QUESTION, FILING, *RESULTS], tools=[FILE])


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6"])
def test_an_example_teaches_calls_as_the_template_writes_them(name, tmp_path):
    model = write_parrot(tmp_path / "model", "Unsaid.", template(name), "<|im_end|>")
    tokenizer = AutoTokenizer.from_pretrained(model)
    stored = [{"function": call | {"arguments": json.dumps(call["arguments"])}} for call in CALLS]
    row = {"messages": [QUESTION, FILING | {"tool_calls": stored}], "tools": [FILE]}
    ((prompt, reply),) = previewed_turns(model, row, tmp_path)
    whole = tokenizer.apply_chat_template([QUESTION, FILING], tools=[FILE], tokenize=False)
    assert f"{prompt}{reply}\n" == whole


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "qwen3_8"])
def test_an_examples_thinking_fills_the_templates_own_block_wherever_it_is_kept(name, tmp_path):
    model = write_parrot(tmp_path / "model", "Unsaid.", template(name), "<|im_end|>")
    usual = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    tokenizer = AutoTokenizer.from_pretrained(model)
    whole = tokenizer.apply_chat_template([QUESTION, usual], tokenize=False, **THINKING)
    for kept in [usual, {"content": "<think>Hm.</think>\nYes."}, {"reasoning": "Hm.", "content": "Yes."}]:
        row = {"messages": [QUESTION, {"role": "assistant", **kept}], "chat_template_kwargs": THINKING}
        ((prompt, reply),) = previewed_turns(model, row, tmp_path)
        assert f"{prompt}{reply}\n" == whole
        with pytest.raises(AssertionError, match="enable_thinking agree"):
            previewed_turns(model, row | {"chat_template_kwargs": {"enable_thinking": False}}, tmp_path)


def pieces_parrot(folder, name):
    """It says "Yes", in a token that no merge leads to, with a tokenizer set up like its family's."""
    is_phi = name.startswith("phi")
    end = "<|end|>" if is_phi else "<end_of_turn>"
    plain = AutoTokenizer.from_pretrained(write_parrot(folder, "Unsaid.", "", "<|end|>"))
    markers = ["<|system|>", "<|user|>", "<|assistant|>"] if is_phi else ["<start_of_turn>"]
    pieces = ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>", *markers, "▁", "ö", "ù", *string.printable]
    pieces += [f"<unused{at}>" for at in range(len(pieces), len(plain))]
    pieces[plain.eos_token_id] = end
    pieces[plain.convert_tokens_to_ids("Unsaid.")] = "▁Yes" if is_phi else "Yes"
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    spaces = normalizers.Replace(" ", "▁")
    spelling = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_phi:
        # It puts a space before each text between markers, and drops the white space after a marker.
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        spelling.append(decoders.Strip(" ", 1))
    else:
        core.normalizer = spaces
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    core.decoder = decoders.Sequence(spelling)
    core.add_special_tokens(
        [AddedToken(marker, rstrip=is_phi, normalized=False) for marker in [*markers, end]]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")
    tokenizer.chat_template = template(name)
    tokenizer.save_pretrained(folder)
    # Only the generation config says that the end of a turn is the end of a reply.
    edit(folder / "config.json", eos_token_id=tokenizer.eos_token_id)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer" if is_phi else "GemmaTokenizer")
    return AutoTokenizer.from_pretrained(
        folder, config=AutoConfig.for_model("phi3" if is_phi else "gemma3_text")
    )


@pytest.mark.parametrize("name", ["gemma3", "phi3_5"])
def test_a_tokenizer_of_sentence_pieces_prompts_ends_and_shares_turns(name, tmp_path):
    model = tmp_path / "model"
    tokenizer = pieces_parrot(model, name)
    assert prompt_ids(model, CONVERSATIONS) == [expected_ids(tokenizer, one) for one in CONVERSATIONS]
    assert prompt_ids(model, ["So it is."], "data.chat=false") == [tokenizer("So it is.")["input_ids"]]

    why = {"role": "user", "content": "Why?"}
    first, second = turns_of_agent(model, [], [why], tmp_path)
    assert (first["text"], len(first["completion_ids"])) == ("Yes", 2)
    sampled = first["prompt_ids"] + first["completion_ids"]
    chat = [QUESTION, {"role": "assistant", "content": "Yes"}, why]
    fresh = expected_ids(tokenizer, chat)
    assert second["prompt_ids"] == sampled + fresh[fresh.index(sampled[-1], len(sampled)) + 1 :]

    turns = previewed_turns(model, {"messages": [*chat, chat[1]]}, tmp_path)
    prompts = [tokenizer.decode(expected_ids(tokenizer, chat[:end])) for end in (1, 3)]
    assert [prompt.replace(" ", "") for prompt, _ in turns] == [one.replace(" ", "") for one in prompts]
    assert [reply for _, reply in turns] == [tokenizer.decode(first["completion_ids"])] * 2


def test_gemma_reads_the_results_of_several_calls_and_so_does_its_saved_template(tmp_path):
    model = tmp_path / "model"
    pieces_parrot(model, "gemma3")
    _, second = turns_of_agent(model, TOOLS, RESULTS, tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    messages = [QUESTION, {"role": "assistant", "content": "Yes"}, *RESULTS]
    assert saved.decode(second["prompt_ids"]) == saved.decode(expected_ids(saved, messages, tools=TOOLS))
    assert "Filed.\n</tool_response>\n<tool_response>\nEmpty." in second["context"]


def parrot_with_processor(model):
    pieces_parrot(model, "gemma3")
    names = ["boi_token", "eoi_token", "image_token"]
    edit(model / "tokenizer_config.json", extra_special_tokens=dict.fromkeys(names, "<mask>"))
    edit(
        model / "preprocessor_config.json", image_processor_type="Gemma3ImageProcessor", image_mean=[0.25] * 3
    )
    edit(model / "processor_config.json", processor_class="Gemma3Processor", image_seq_length=7)
    edit(model / "chat_template.json", chat_template=template("gemma3"))
    return model


def test_a_script_for_trl_may_give_a_processor_for_its_tokenizer(tmp_path):
    model = parrot_with_processor(tmp_path / "model")
    processor = AutoProcessor.from_pretrained(model)
    processor.chat_template = "Q: {{ messages[0].content }}"
    args = GRPOConfig(str(tmp_path / "run"), max_steps=1, max_completion_length=4, bf16=False, use_cpu=True)
    rows = [{"prompt": [{"role": "user", "content": "Why?"}]}]
    trainer = GRPOTrainer(str(model), lambda prompts, **_: [1.0] * len(prompts), args, rows, None, processor)
    trainer.train()
    assert AutoProcessor.from_pretrained(tmp_path / "run/model").chat_template == processor.chat_template


def test_a_saved_model_and_an_export_load_as_a_processor_with_the_runs_template(tmp_path):
    model = parrot_with_processor(tmp_path / "model")
    own = tmp_path / "own.jinja"
    own.write_text("Q: {{ messages[0].content }}")
    settings = ["data.train=builtin:arithmetic", "reward=number", f"chat_template={own}", "save.every=1"]
    run = train(tmp_path, f"model={model}", *settings, *ONE_GROUP)
    cohort("export", str(run.folder), str(tmp_path / "export"))
    for folder in (run.model, tmp_path / "export"):
        processor = AutoProcessor.from_pretrained(folder)
        assert (processor.image_seq_length, processor.image_processor.image_mean[0]) == (7, 0.25)
        assert processor.chat_template == own.read_text()
