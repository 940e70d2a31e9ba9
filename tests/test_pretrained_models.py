"""`hf:NAME`: batched decoding against uncached decoding, prompt formats, and whole diagnoses."""

import json
import re
import runpy
import shlex
import string
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from etils import epath
from tiny_language_models import ARCHITECTURES, create_model, create_tokenizer, save_model

import ltd_jax
from ltd_jax.config import loading
from ltd_jax.errors import TerminationRequested, UserError
from ltd_jax.evaluation.batched_decoding import BatchedDecoder, Request
from ltd_jax.evaluation.pretrained_model import PretrainedModel
from ltd_jax.evaluation.text_models import GenerationError, TextOptions
from ltd_jax.tasks.registry import TASKS
from ltd_jax.workdir.diagnosis import read_diagnosis

FLAGS = ["diagnose", tiny.CONFIG_FLAG, "--config.data.alphabet_size=52", "--out=w", "--shots=2"]
RUN = epath.Path("w/runs/base-lm-seed0")
PREFIX_TOKENS = [3, 1, 4, 1, 5, 9, 2]


@pytest.fixture(autouse=True)
def single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def create_requests():
    rng = np.random.default_rng(0)
    return [
        Request(PREFIX_TOKENS + rng.integers(20, size=rng.integers(1, 7)).tolist(), int(rng.integers(1, 9)))
        for _ in range(14)
    ]


def is_answer_complete(tokens):
    return tokens[-1] % 7 == 0


@torch.inference_mode()
def decode_without_cache(model, request):
    tokens = []
    while len(tokens) < request.max_new_tokens and not (tokens and is_answer_complete(tokens)):
        logits = model(torch.tensor([request.prompt_tokens + tokens]), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def decode_in_batches(model, prefix_tokens=PREFIX_TOKENS, batch_size=5):
    requests = create_requests()
    decoder = BatchedDecoder(model, is_answer_complete, batch_size)
    assert set(decoder.decode_requests(requests, prefix_tokens)) == set(requests)
    return [request.new_tokens for request in requests]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_decoding_equals_uncached_decoding(architecture):
    model = create_model(architecture, 20)
    model.generation_config.repetition_penalty = 5.0
    expected = [decode_without_cache(model, request) for request in create_requests()]
    assert len(set(map(tuple, expected))) > 7
    for prefix_tokens in (PREFIX_TOKENS, [], [*PREFIX_TOKENS[:3], 19, 19]):
        assert decode_in_batches(model, prefix_tokens) == expected


def test_model_reads_the_prefix_once_and_every_other_token_once():
    model, shapes = create_model("llama", 20), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    new_tokens = decode_in_batches(model)
    suffix_count = sum(len(request.prompt_tokens) - len(PREFIX_TOKENS) for request in create_requests())
    expected_count = len(PREFIX_TOKENS) + suffix_count + sum(len(tokens) - 1 for tokens in new_tokens)
    assert sum(shape.numel() for shape in shapes[1:]) == expected_count  # The first call inspects the cache.
    assert max(shape[0] for shape in shapes) == 5


def test_batch_is_halved_when_memory_is_exhausted():
    model, max_row_count = create_model("llama", 20), 2
    expected = decode_in_batches(model)

    def check_memory(_, inputs):
        if inputs[0].shape[1] == 1 and len(inputs[0]) > max_row_count:
            raise torch.OutOfMemoryError

    decoder = BatchedDecoder(model, is_answer_complete, 5)
    model.get_input_embeddings().register_forward_pre_hook(check_memory)
    assert decode_in_batches(model) == expected
    max_row_count = 0
    with pytest.raises(GenerationError, match="does not fit"):
        list(decoder.decode_requests(create_requests(), PREFIX_TOKENS))


def test_nonfinite_logits_are_not_decoded():
    model = create_model("llama", 20)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(GenerationError, match="non-finite"):
        decode_in_batches(model)


def load_format(directory, tokenizer=None, **options):
    model = PretrainedModel(save_model(directory, tokenizer).removeprefix("hf:"), TextOptions(**options))
    return model, model.create_format([("x1ab12", "ab2")], string.ascii_letters)


@pytest.mark.parametrize(
    ("options", "extra_merges", "expected"),
    [
        ({}, [], "<s>x 1 a b 1 2 a b 2\n1 c 1 2"),
        ({}, [(" q", " Z")], "<s>x,1,a,b,1,2,a,b,2\n1,c,1,2"),
        ({"spaced": False, "instruction": "Copy."}, [], "<s>Copy.\nx1ab12ab2\n1c12"),
        (
            {"chat": True, "instruction": "{{ 6 * 7 }}"},
            [],
            "<s>[user]{{ 6 * 7 }}\n\nx 1 a b 1 2</s>[assistant]a b 2</s>[user]1 c 1 2</s>[assistant]",
        ),
    ],
)
def test_model_receives_the_formatted_prompt(tmp_path, monkeypatch, options, extra_merges, expected):
    tokenizer, texts = create_tokenizer(extra_merges), []

    def record_requests(_, requests, prefix_tokens):
        texts.extend(map(tokenizer.decode, [requests[0].prompt_tokens, prefix_tokens]))
        return []

    monkeypatch.setattr(BatchedDecoder, "decode_requests", record_requests)
    model, prompt_format = load_format(tmp_path, tokenizer, **options)
    list(model.complete_prompts(["1c12"], TASKS["base"], prompt_format))
    assert texts == [expected, expected[: re.search("1.?c", expected).start()]]


@pytest.mark.parametrize(
    ("is_chat", "output", "expected"),
    [
        (False, " c 2 c", "c2"),
        (False, " c</s> c", "c"),
        (False, "\nc 2", ""),
        (True, "\nc\nc 2", "c"),
        (False, " c c c c c c c 2", "ccccc"),
    ],
)
def test_answer_ends_at_its_first_terminator(tmp_path, monkeypatch, is_chat, output, expected):
    model, prompt_format = load_format(tmp_path, chat=is_chat)
    tokenizer = create_tokenizer()
    tokens = iter(tokenizer.encode(output, add_special_tokens=False))
    monkeypatch.setattr("ltd_jax.evaluation.batched_decoding._select_tokens", lambda *_: [next(tokens)])
    assert list(model.complete_prompts(["1c12"], TASKS["base"], prompt_format)) == [("1c12", expected)]


@pytest.fixture
def copying_model(command, monkeypatch):
    """Replace the tiny model's tokens by a copy of the target if the gap is at most `state["max_gap"]`."""
    tokenizer, state = create_tokenizer(), {"max_gap": 37, "prompts": [], "max_prompt_count": None}

    def copy_targets(decoder, requests, _):
        for request in requests:
            if len(state["prompts"]) == state["max_prompt_count"]:
                raise TerminationRequested
            state["prompts"].append(tokenizer.decode(request.prompt_tokens))
            _, target, gap, _ = re.split("[12]", state["prompts"][-1].splitlines()[-1])
            text = f"{target if len(gap.split()) <= state['max_gap'] else ' '}2\nx 1 y"
            for token in tokenizer.encode(text, add_special_tokens=False)[: request.max_new_tokens]:
                if not decoder._is_finished(request):
                    request.new_tokens.append(token)
            yield request

    monkeypatch.setattr(BatchedDecoder, "decode_requests", copy_targets)
    return state


def test_diagnosis_resumes_and_counts_the_models_tokens(command, copying_model):
    flags = [*FLAGS, f"--model={save_model('lm')}", "--max-gap=64", "--max-padding=64", "--max-length=6"]
    copying_model["max_prompt_count"] = 300
    assert "Saved: 300 completions" in command(*flags, status=75).err
    copying_model["max_prompt_count"] = None
    command(*flags)
    prompts = copying_model["prompts"]
    assert len(prompts) - len(set(prompts)) == 16  # The verification sample.
    diagnosis = read_diagnosis(RUN)
    assert [finding.cause for finding in diagnosis.findings if finding.is_detected] == ["distance"]
    notes = " ".join(diagnosis.notes)
    # Each of the two markers is a space token and a digit token.
    assert "at most 8 characters (10 tokens) in distribution, and 12 characters (14 tokens)" in notes
    assert "distance limit is 37 letters, or 37 tokens" in notes
    assert "Letters are spaced" in notes and "follows 2 solved training examples" in notes

    prompts.clear()
    command(*flags)
    assert len(prompts) == 16 and read_diagnosis(RUN) == diagnosis
    assert "another prompt format" in command(*flags, "--chat", status=2).err
    assert "another experiment" in command(*flags, "--name=other", "--config.data.max_gap=2", status=2).err
    save_model("lm", seed=1)
    assert "other weights" in command(*flags, status=2).err
    assert len(prompts) == 16


def test_context_window_leaves_causes_untested(command, copying_model):
    copying_model["max_gap"] = 1_000
    command(*FLAGS, f"--model={save_model('lm', max_position_embeddings=80)}")
    findings = read_diagnosis(RUN).findings
    assert [finding.is_detected for finding in findings] == [False, False, None, None, None, None]
    assert all("context window holds 80" in finding.evidence for finding in findings[2:])
    assert findings[3].limit.is_lower_bound and 3 < findings[3].limit.value < 80


def test_test_strings_past_a_position_table_are_omitted(command):
    model_flag = f"--model={save_model('lm', architecture='gpt2', n_positions=70)}"
    command(*FLAGS, model_flag, "--config.data.test_gap=40")
    omitted_count = 80 - len(pd.read_csv(RUN / "outcomes.csv.gz"))
    assert f"{omitted_count} test strings exceed the context window" in read_diagnosis(RUN).notes[-1]
    assert "Decrease --shots" in command(*FLAGS[:-1], model_flag, status=2).err


def test_remote_code_runs_only_on_request(command, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = [*FLAGS, f"--model={save_model('lm')}"]
    Path("lm/own.py").write_text(
        "import transformers\n"
        "open('executed', 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads(Path("lm/config.json").read_text()) | {"model_type": "own", "auto_map": auto_map}
    Path("lm/config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in command(*flags, status=2).err
    with pytest.raises(UserError, match="must be True or False"):
        ltd_jax.diagnose("hf:lm", config="quick", out="w", trust_remote_code="false")
    assert not Path("executed").exists()
    command(*flags, "--trust-remote-code")
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("tokenizer_options", "config_edit", "flags", "message"),
    [
        ({"is_uncased": True}, {}, [], "merges or alters the letters"),
        ({"chat_template": None}, {}, ["--chat"], "has no chat template"),
        ({}, {"num_hidden_layers": 3}, [], "has no weights for model.layers.2"),
        ({}, {"architectures": ["BertForMaskedLM"]}, [], "masked language model"),
        ({}, {"model_type": "unknown"}, [], "cannot be loaded"),
        ({}, {}, ["--batch-size=0"], "--batch-size is 0"),
        ({}, {}, ["--config.data.train_size=1"], "--shots is 2"),
    ],
)
def test_unusable_model_is_rejected(command, tokenizer_options, config_edit, flags, message):
    model_flag = f"--model={save_model('lm', create_tokenizer(**tokenizer_options))}"
    Path("lm/config.json").write_text(
        json.dumps(json.loads(Path("lm/config.json").read_text()) | config_edit)
    )
    assert message in command(*FLAGS, model_flag, *flags, status=2).err


def test_missing_directory_and_missing_extra_are_named(command, monkeypatch):
    assert "There is no directory './lm'" in command(*FLAGS, "--model=hf:./lm", status=2).err
    assert "--chat applies only to a text model" in command("diagnose", "w", "--chat", status=2).err
    monkeypatch.delitem(sys.modules, PretrainedModel.__module__)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "transformers extra" in command(*FLAGS, "--model=hf:./lm", status=2).err


def test_function_gets_examples_and_spaces_on_request(tmp_path, no_page):
    texts = []

    def generate(prompts):
        texts.extend(prompts)
        return [re.split("[12]", prompt.splitlines()[-1])[1] for prompt in prompts]

    options = {"config": tiny.get_config(), "out": tmp_path, "budget": 200, "shots": 3, "spaced": True}
    for seed in (0, 1):
        assert ltd_jax.diagnose(generate, seed=seed, **options).examples["correct"].all()
    assert all(re.fullmatch(r"((\w )+2\n){3}(\w )+2", text) for text in texts)
    assert len({text.rpartition("\n")[0] for text in texts}) == 2
    with pytest.raises(UserError, match="--chat applies only to a Hugging Face model"):
        ltd_jax.diagnose(generate, chat=True, **options)


def test_manual_examples_run(command, monkeypatch):
    """With a tiny model in a directory of the real one's name, and a smaller `quick`."""
    page = (Path(__file__).parents[1] / "docs/text_models.md").read_text()
    save_model("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1)
    get_config = loading.get_config

    def get_smaller_config(name):
        config = get_config(name)
        config.data.update(train_size=100, validation_size=10, test_size=80)
        return config

    monkeypatch.setattr(loading, "get_config", get_smaller_config)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    for filename, language, code in re.findall(r"(?s)(?:`(\w+\.py)`:\n\n)?```(\w+)\n(.*?)```", page):
        if filename:
            Path(filename).write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "python":
                    monkeypatch.setattr(sys, "argv", arguments)
                    runpy.run_path(arguments[0])
                else:
                    command(*arguments)
    del sys.modules["mine"]
    assert len(list(Path("runs/smol/runs").glob("*/diagnosis.json"))) == 3
    diagnosis = read_diagnosis(epath.Path("runs/function/runs/base-generate-seed0"))
    assert [(item.cause, item.limit.value) for item in diagnosis.findings if item.is_detected] == [
        ("distance", 37)
    ]
    assert pd.read_csv("runs/outside/runs/base-mine-seed0/grid.csv.gz")["correct"].tolist() == [50, 50, 0] * 2
