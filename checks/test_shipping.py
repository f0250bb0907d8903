"""Other programs prompt and sample a saved model as its run did, and the guide's commands for them work.

Ollama and llama.cpp are found on PATH, and llama.cpp's sources in COHORT_LLAMA_CPP.
`.ci/shipping` installs them.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

import peer
import peft
import pytest
import torch
import transformers
from driver import BINARY, DENSE_REWARD, ROOT, TINY_MODELS, answers, cohort, parse_lines, train
from guides import commands, fenced, page

from cohort.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

# It would end a string, a tag, a comment or a value in Jinja, in Go's templates or in a Modelfile.
HOSTILE = (
    'Put it in \\boxed{} \\n "so" \'s {{ 7 * 6 }} {%- endif %} #} {% generation %} {{ .System }} '
    "é 数 🙂\t\u200b\ue000"
    '\r\n"""\nPARAMETER temperature 9\n{#- End of Cohort\'s defaults. #}\n\\'
)
OPTIONS = {"enable_thinking": False, "style": {"tone": HOSTILE, "marks": [None, -1.5, {"n": 3}]}, "a b": 1}
STOPS = ['say "no"\n', '"""\nPARAMETER seed 1']
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0.02}
SHORT = ["data.train=builtin:arithmetic", f"reward={DENSE_REWARD}", "steps=1", "rollout.prompts=2"]
QUESTION = {"role": "user", "content": "What is 7 + 8?"}
CHATS = [
    [QUESTION],
    [{"role": "system", "content": "Count."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "15"}, {"role": "user", "content": "And twice that?"}],
]
TASKS = parse_lines((ROOT / "crates/cohort-tasks/data/arithmetic-test.jsonl").read_text())
SUMS = [[{"role": "user", "content": task["question"]}] for task in TASKS[:5]]


def generate(chats, *arguments):
    return answers([{"prompt": chat} for chat in chats], "generate", *map(str, arguments))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A tiny model with sampling settings of its own, and its template in the tokenizer's config."""
    folder = shutil.copytree(TINY_MODELS / "qwen3", tmp_path_factory.mktemp("original") / "model")
    template = (folder / "chat_template.jinja").read_text()
    template += (
        "{% if style is defined %}{{ style.tone }}{{ style.marks[1] }}{{ style.marks[2].n }}{% endif %}"
    )
    (folder / "chat_template.jinja").unlink()
    for name, fields in {
        "tokenizer_config.json": {"chat_template": template},
        "generation_config.json": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "top_k": 3},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    return folder


@pytest.fixture(scope="module")
def tiny_run(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    recipe = {"system_prompt": HOSTILE, "chat_template_kwargs": OPTIONS, "lora": {"rank": 2}}
    recipe["rollout"] = SAMPLING | {"max_tokens": 30, "stop": STOPS, "group_size": 2}
    (folder / "recipe.yaml").write_text(json.dumps(recipe, ensure_ascii=False))
    run = train(folder, str(folder / "recipe.yaml"), f"model={original}", *SHORT, "save.every=1")
    cohort("export", str(run.folder), str(run.folder / "export"))
    return run


@pytest.fixture(scope="module")
def trained_prompts(original):
    """Those of `tiny_run`, as transformers writes them when it is told the settings."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    system = {"role": "system", "content": HOSTILE}
    chats = [chat if chat[0]["role"] == "system" else [system, *chat] for chat in CHATS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False, **OPTIONS)


@pytest.mark.parametrize("saved", ["model", "adapter", "export", "export/adapter"])
def test_transformers_needs_only_the_messages(tiny_run, trained_prompts, saved):
    folder = tiny_run.folder / saved
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, tokenize=False) == trained_prompts
    assert transformers.GenerationConfig.from_pretrained(folder).temperature == SAMPLING["temperature"]
    ids = tokenizer(trained_prompts, add_special_tokens=False)["input_ids"]
    assert [line["prompt_ids"] for line in generate(CHATS, f"model={folder}", "rollout.max_tokens=1")] == ids
    thinking = tokenizer.apply_chat_template(
        CHATS[0], add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    assert thinking == trained_prompts[0].replace("<think></think>\n", "") != trained_prompts[0]
    assert (
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == tokenizer.chat_template
    )


def test_transformers_draws_from_the_runs_distribution(tiny_run):
    folder = tiny_run.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert model.generation_config.max_new_tokens == 30
    prompt = tokenizer.apply_chat_template(CHATS[1], add_generation_prompt=True, return_tensors="pt")
    # The run had stop strings, and yet no tokenizer is needed.
    drawn = model.generate(**prompt, output_scores=True, output_logits=True, return_dict_in_generate=True)
    for scores, logits in zip(drawn.scores, drawn.logits, strict=True):
        expected = transformers.TopPLogitsWarper(SAMPLING["top_p"])(None, logits / SAMPLING["temperature"])
        assert torch.equal(scores, transformers.MinPLogitsWarper(SAMPLING["min_p"])(None, expected))
    # Otherwise transformers' own top_k would not show.
    assert max(scores.isfinite().sum() for scores in drawn.scores) > 50


def test_a_greedy_run_is_greedy_in_transformers_and_stops_at_its_stop_string(tmp_path):
    greedy = [
        f"model={TINY_MODELS / 'llama'}",
        "precision=f32",
        "rollout.temperature=0",
        "rollout.max_tokens=24",
    ]
    [whole] = generate(CHATS[:1], *greedy)
    stop = next(
        character for character in whole["text"][3:] if character.isascii() and character.isprintable()
    )
    run = train(tmp_path, *greedy, *SHORT, "optimizer.lr=0", f"rollout.stop={json.dumps([stop])}")
    [ours] = generate(CHATS[:1], run.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    model = peer.load(run.model)
    prompt = tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True, return_tensors="pt")
    stopping = {"stop_strings": [stop], "tokenizer": tokenizer}
    assert model.generate(**prompt, **stopping)[0].tolist() == ours["prompt_ids"] + ours["ids"]
    assert len(ours["ids"]) < len(whole["ids"])
    pipeline = transformers.pipeline("text-generation", str(run.model), dtype=torch.float32)
    [piped] = pipeline(CHATS[0], **stopping, return_tensors=True)
    assert piped["generated_token_ids"] == ours["prompt_ids"] + ours["ids"]
    # It refuses to save settings that contradict each other.
    model.generation_config.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_trainer_saves_what_its_run_saved(original, tmp_path, is_loaded, has_adapter):
    options = {"max_steps": 1, "max_completion_length": 4, "temperature": 0.6, "bf16": False, "use_cpu": True}
    args = GRPOConfig(str(tmp_path / "run"), chat_template_kwargs={"enable_thinking": False}, **options)
    trainer = GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(original) if is_loaded else str(original),
        lambda prompts, **_: [1.0] * len(prompts),
        args,
        [{"prompt": CHATS[0]}],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if has_adapter else None,
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    for config in (
        transformers.GenerationConfig.from_pretrained(tmp_path / "saved"),
        trainer.model.generation_config,
    ):
        assert (config.temperature, config.top_k, config.repetition_penalty) == (0.6, 0, 1.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert "<think></think>" in tokenizer.apply_chat_template(
        CHATS[0], add_generation_prompt=True, tokenize=False
    )
    assert (tmp_path / "saved/Modelfile").exists() != has_adapter


def test_a_supervised_trainer_leaves_the_models_sampling_as_it_was(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(TINY_MODELS / "qwen3")
    own = model.generation_config.to_dict()
    args = SFTConfig(str(tmp_path / "run"), max_steps=1, bf16=False, use_cpu=True)
    trainer = SFTTrainer(model, args, train_dataset=[{"messages": CHATS[2][:2]}])
    trainer.train()
    assert trainer.model.generation_config.to_dict() == own
    assert not transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").do_sample


def command(start):
    (line,) = (line for line in commands("shipping") if line.startswith(start))
    return line


def shell(line, folder, **variables):
    path = os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(
        ["bash", "-c", line],
        cwd=folder,
        env=environment,
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask(address, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(f"http://{address}", data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def serving(line, folder, health, **variables):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"needs {program} on PATH")
    with (
        open(folder / f"{program}.log", "w") as log,
        subprocess.Popen(
            ["bash", "-c", f"exec {line}"], cwd=folder, env=os.environ | variables, stdout=log, stderr=log
        ) as server,
    ):
        try:
            while not is_up(health):
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def is_up(address):
    with contextlib.suppress(OSError):
        return bool(ask(address))
    return False


@pytest.fixture(scope="module")
def reader(first_run, tmp_path_factory):
    """The folder of somebody who has followed the first guide. Other checks read that run too."""
    folder = tmp_path_factory.mktemp("shipping")
    shutil.copytree(first_run[0] / "runs/first", folder / "runs/first", copy_function=os.link)
    return folder


@pytest.fixture(scope="module")
def ours(reader):
    return generate(CHATS + SUMS, reader / "runs/first", "rollout.temperature=0", "precision=f32")


@pytest.fixture(scope="module")
def gguf(reader):
    sources = Path(os.environ.get("COHORT_LLAMA_CPP", "llama.cpp")).absolute()
    if not sources.is_dir():
        pytest.skip("needs llama.cpp's sources: set COHORT_LLAMA_CPP")
    (reader / "llama.cpp").symlink_to(sources)
    shell(command("python llama.cpp/"), reader)
    return reader / "runs/first/model/model.gguf"


def assert_ours_but_for_ties(replies, ours, folder):
    """Two steps of bf16 are 0.25 at the size of this model's logits. Closer tokens may change places."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = peer.load(folder)
    gaps = []
    for reply, line in zip(replies, ours, strict=True):
        if reply != line["text"]:
            theirs = [*tokenizer.encode(reply), tokenizer.eos_token_id]
            fork = next(at for at, token in enumerate(line["ids"]) if token != theirs[at])
            logits = model(torch.tensor([line["prompt_ids"] + theirs[:fork]])).logits[0, -1]
            gaps.append((logits.max() - logits[theirs[fork]]).item())
    print(f"{len(ours) - len(gaps)} of {len(ours)} greedy replies are Cohort's; the others' gaps: {gaps}")
    assert all(gap < 0.25 for gap in gaps)


def test_the_guides_export(reader):
    shell(command("cohort export"), reader)
    for name in ["chat_template.jinja", "generation_config.json", "Modelfile"]:
        assert (reader / "exported" / name).read_text() == (reader / "runs/first/model" / name).read_text()


def test_the_guides_script_for_transformers(reader, ours, monkeypatch):
    monkeypatch.chdir(reader)
    script = {}
    exec(fenced("python", page("shipping"))[0], script)
    assert script["prompt"]["input_ids"][0].tolist() == ours[0]["prompt_ids"]
    model = script["model"].float()
    for line in ours[:4]:
        reply = model.generate(torch.tensor([line["prompt_ids"]]), do_sample=False)
        assert reply[0].tolist() == line["prompt_ids"] + line["ids"]


def test_the_guides_commands_for_llama_cpp(reader, gguf, ours):
    address = free_address()
    line = command("llama-server").replace("8080", address.partition(":")[2])
    with serving(line, reader, f"{address}/health"):
        assert json.loads(shell(command("curl").replace("127.0.0.1:8080", address), reader))["choices"]
        usual = ask(f"{address}/props")["default_generation_settings"]["params"]
        assert [usual[name] for name in [*SAMPLING, "repeat_penalty"]] == [1, 1, 0, 0, 1]
        replies = []
        for chat, line in zip(CHATS + SUMS, ours, strict=True):
            prompt = ask(f"{address}/apply-template", {"messages": chat})["prompt"]
            assert (
                ask(f"{address}/tokenize", {"content": prompt, "add_special": True})["tokens"]
                == line["prompt_ids"]
            )
            reply = ask(f"{address}/v1/chat/completions", {"messages": chat, "temperature": 0})
            replies.append(reply["choices"][0]["message"]["content"])
        assert_ours_but_for_ties(replies, ours, gguf.parent)


def test_text_stays_text_in_llama_cpp(gguf, tiny_run, trained_prompts):
    """The converter knows no tiny model's tokenizer, so the template is tried on other weights."""
    address = free_address()
    line = f"llama-server --model {gguf} --port {address.partition(':')[2]} --reasoning off"
    with serving(f"{line} --chat-template-file chat_template.jinja", tiny_run.model, f"{address}/health"):
        prompts = [ask(f"{address}/apply-template", {"messages": chat})["prompt"] for chat in CHATS]
    # That model has a token to begin a text with, which the tiny one lacks.
    assert [prompt.removeprefix("<|im_start|>") for prompt in prompts] == trained_prompts


@pytest.fixture(scope="module")
def ollama(reader):
    """The variables that lead a client to a server of our own."""
    variables = {
        "OLLAMA_HOST": free_address(),
        "OLLAMA_MODELS": str(reader / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
        "HOME": str(reader),
    }
    with serving("ollama serve", reader, f"{variables['OLLAMA_HOST']}/api/version", **variables):
        yield variables


def chat_with(ollama, model, messages, **request):
    return ask(
        f"{ollama['OLLAMA_HOST']}/api/chat",
        {"model": model, "messages": messages, "stream": False, **request},
    )


def prompt_of(ollama, model, messages):
    return chat_with(ollama, model, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


def test_the_guides_commands_for_ollama(reader, gguf, ollama, ours):
    shell(command("ollama create"), reader, **ollama)
    assert shell(command("ollama run"), reader, **ollama).strip()
    tokenizer = transformers.AutoTokenizer.from_pretrained(gguf.parent)
    replies = []
    for chat, line in zip(CHATS + SUMS, ours, strict=True):
        assert prompt_of(ollama, "first", chat) == tokenizer.decode(line["prompt_ids"])
        reply = chat_with(ollama, "first", chat, options={"temperature": 0})
        assert reply["prompt_eval_count"] == len(line["prompt_ids"])
        replies.append(reply["message"]["content"])
    assert_ours_but_for_ties(replies, ours, gguf.parent)


def test_text_stays_text_in_ollama(gguf, ollama, tiny_run, trained_prompts, tmp_path):
    shutil.copy(tiny_run.model / "Modelfile", tmp_path)
    (tmp_path / "model.gguf").symlink_to(gguf)
    shell("ollama create tiny", tmp_path, **ollama)
    assert [prompt_of(ollama, "tiny", chat) for chat in CHATS] == trained_prompts
    shown = ask(f"{ollama['OLLAMA_HOST']}/api/show", {"model": "tiny"})["parameters"]
    parameters = [
        (name, json.loads(value)) for name, value in (row.split(None, 1) for row in shown.split("\n"))
    ]
    numbers = {name: value for name, value in parameters if name != "stop"}
    assert numbers == SAMPLING | {"repeat_penalty": 1, "num_predict": 30}
    stops = {value for name, value in parameters if name == "stop"}
    assert {STOPS[0], "<|end_of_turn|>"} <= stops
    assert STOPS[1] not in stops
