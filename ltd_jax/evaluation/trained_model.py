"""Loads a finished run, to complete prompts or to evaluate it further."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from etils import epath

from ltd_jax import limits
from ltd_jax.config import parsing
from ltd_jax.config.schema import RunSettings
from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.evaluation.reproduction import reproduces_results
from ltd_jax.models import MODELS, signing
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.models.registry import ModelSpec, load_model_spec
from ltd_jax.runtime import devices, files
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.registry import TASKS, Task
from ltd_jax.tasks.user_tasks import get_task
from ltd_jax.workdir import layout, run_configs, weights
from ltd_jax.workdir.schema import StoredConfig


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A run's model, with the parameters of its best validation.

    Attributes:
        folder: The run directory.
        settings: The run's settings.
        flat_model: The model.
        flat_params: The parameters from the run's weights.npz.
        task_name: The stored name of the task.
        task: None if it is a user's task that was not passed to `load`.
    """

    folder: epath.Path
    settings: RunSettings
    flat_model: FlatModel
    flat_params: FlatParams
    task_name: str
    task: Task | None

    def complete(self, prompts: Sequence[str]) -> list[str]:
        """Decode each of `prompts` greedily. A completion includes its closing `2` if the model emits one.

        Raises:
            UserError: a prompt is malformed, too long, or outside the run's alphabet or its task's domain; or
                the model returns non-finite logits.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not len(prompts):
            return []
        alphabet = vocabulary.decode_tokens(vocabulary.get_alphabet(self.settings.data.alphabet_size))
        max_new_tokens = []
        for prompt in prompts:
            target = _validate_prompt(prompt, alphabet)
            answer_length = len(self.task.answer(target)) if self.task else 4 * len(target)
            # Bounds the output of a model that never emits `2`, well past the end of the correct answer.
            max_new_tokens.append(16 + 2 * answer_length)
        evaluator = Evaluator(self.flat_model, jax.local_devices()[0], max_batch_size=len(prompts))
        examples = Examples.from_texts(prompts, [""] * len(prompts))
        return evaluator.generate_completions(self.flat_params, examples, np.array(max_new_tokens))


def load(run: epath.PathLike, model: Any = None, task: Any = None) -> TrainedModel:
    """Load a trained run. Stored names are never imported, so a user's code must be passed again.

    Args:
        run: A run directory, or a workdir with exactly one run.
        model: A user's model, as a class or `file.py:Class`. Required if the run trained one.
        task: A user's task, as a function or `file.py:function`. `complete` works without it.

    Raises:
        UserError: `run` is not one trained run, or `model` or `task` differs from the one that it used.
    """
    run_directory = _find_run_directory(files.resolve_path(run))
    config = run_configs.read_config(run_directory)
    if config.kind == "outside":
        raise UserError(
            f"{run_directory} contains external predictions, and no model. Specify a trained run."
        )
    settings = _validate_settings(config.settings)
    model_spec = _resolve_model_spec(config, model)
    resolved_task = _resolve_task(config, task)

    @functools.cache
    def get_splits() -> splits.Splits | None:
        return splits.generate_splits(resolved_task, settings.data) if resolved_task else None

    if task is not None and (data := get_splits()) and data.checksum != config.data_checksum:
        raise UserError(
            f"The task {resolved_task and resolved_task.name} is not the {config.task} that this run "
            "trained on: its strings differ. Restore the task's code, or train again."
        )

    devices.configure_jax()
    flat_model, arrays = FlatModel(model_spec, settings.model), weights.read_weights(run_directory)
    _verify_model(flat_model, run_directory, config, get_splits)
    flat_params = flat_model.encode_params(arrays)
    if flat_params is None:
        raise UserError(
            f"The weights in {run_directory} do not match its config. Restore both from a backup."
        )
    return TrainedModel(run_directory, settings, flat_model, flat_params, config.task, resolved_task)


def _validate_prompt(prompt: str, alphabet: str) -> str:
    """Check the syntax, the size and the letters of `prompt`. Returns its target."""
    padding, target, gap = parse_prompt(prompt)
    limits.check_limit("The target's length", len(target), limits.MAX_LENGTH)
    limits.check_limit("The length of the gap or the padding", max(len(gap), len(padding)), limits.MAX_GAP)
    if unknown_letters := set(padding + target + gap) - set(alphabet):
        raise UserError(
            f"The prompt {prompt!r:.80} contains {min(unknown_letters)!r}. "
            f"Use only the letters of this run's alphabet, {alphabet}."
        )
    return target


def _find_run_directory(path: epath.Path) -> epath.Path:
    run_directories = run_configs.list_verified_run_directories(path)
    if not run_directories:
        raise UserError(f"{path} contains no runs. Train one first.")
    if len(run_directories) > 1:
        raise UserError(
            f"{path} contains {len(run_directories)} runs. "
            f"Specify one run directory, such as {run_directories[0]}"
        )
    return run_directories[0]


def _validate_settings(stored_settings: RunSettings) -> RunSettings:
    """Apply a config's range checks to stored settings, since a workdir may come from anyone."""
    settings = RunSettings.from_flat_dict(
        {key: parsing.validate_value(key, value) for key, value in stored_settings.to_flat_dict().items()}
    )
    parsing.validate_data_settings(settings)
    return settings


def _resolve_model_spec(config: StoredConfig, model: Any) -> ModelSpec:
    stored_name, is_user_model = config.model, bool(config.model_source)
    if model is None and (is_user_model or stored_name not in MODELS):
        raise UserError(f"This run's model is your own. Specify its source: --model=FILE.py:{stored_name}")
    model_spec = model if isinstance(model, ModelSpec) else load_model_spec(model or stored_name)
    if model_spec.is_built_in and (is_user_model or model_spec.name != stored_name):
        raise UserError(
            f"The model {model_spec.name} is not the {stored_name} that this run trained. Specify that model."
        )
    return model_spec


def _resolve_task(config: StoredConfig, task: Any) -> Task | None:
    if task is not None:
        return get_task(task)
    return None if config.task_source else TASKS.get(config.task)


def _verify_model(
    flat_model: FlatModel,
    run_directory: epath.Path,
    config: StoredConfig,
    get_splits: Callable[[], splits.Splits | None],
) -> None:
    """Raise UserError unless `flat_model` computes the same function as the run's model."""
    signature, model_name = config.model_signature, flat_model.spec.name
    if signature and signing.matches_signature(flat_model.spec, signature):
        return
    # An edit to an initializer or to dropout changes the signature, but not a trained model's outputs.
    data, is_reproduced = get_splits(), None
    if data or not signature:
        is_reproduced = reproduces_results(
            flat_model, run_directory, config.settings.seed, data.validation if data else None
        )
    if is_reproduced is None and not signature:
        raise UserError(
            f"This run has no signature, so the model {model_name} is verified on its validation strings. "
            f"Specify the source of its task: --task=FILE.py:{config.task}"
        )
    if not is_reproduced:
        raise UserError(
            f"The model {model_name} is not the {config.model} that this run trained: its parameters or "
            f"logits differ. Restore the model's code and the run's {layout.WEIGHTS_FILE}, or train again."
        )
