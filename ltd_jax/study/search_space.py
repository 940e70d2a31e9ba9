"""What a search varies for one model, and sampling it with Optuna."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from ltd_jax.config.parsing import StudyConfig, validate_value
from ltd_jax.config.schema import OPTION_PREFIX, RunSettings
from ltd_jax.errors import UserError
from ltd_jax.models.registry import ModelSpec
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.workdir import layout, run_configs

Distributions = dict[str, BaseDistribution]  # By config key.


class SearchSpace(NamedTuple):
    static: Distributions  # Shared by a round's trials, so that they can train as one group.
    per_trial: Distributions


def create_search_space(config: StudyConfig, model_spec: ModelSpec) -> SearchSpace:
    """A key that `config` sets is not searched."""
    search = config.search
    choices: dict[str, Any] = {
        "model.width": search.widths,
        "model.layers": search.layers,
        "train.optimizer": search.optimizers,
        "train.curriculum_fraction": search.curriculum_fractions,
    }
    for name, values in getattr(model_spec.module_class, "search_space", {}).items():
        if name not in {*model_spec.option_names, "width", "layers"}:
            raise UserError(f"The search_space of {model_spec.name} names {name!r}, which is not its field.")
        key = f"model.{name}" if name in ("width", "layers") else OPTION_PREFIX + name
        choices[key] = validate_value(key, list(values))
    static: Distributions = {key: CategoricalDistribution(values) for key, values in choices.items()}
    per_trial: Distributions = {
        "train.learning_rate": FloatDistribution(
            min(search.learning_rates), max(search.learning_rates), log=True
        ),
        "train.weight_decay": FloatDistribution(
            min(search.weight_decays), max(search.weight_decays), log=True
        ),
    }
    if "dropout_rate" in model_spec.field_names:
        per_trial["train.dropout"] = CategoricalDistribution(search.dropouts)
    return SearchSpace._make(
        {key: distributions[key] for key in distributions if config.run_values.get(key) is None}
        for distributions in (static, per_trial)
    )


def create_optuna_study(
    distributions: Distributions,
    history: Iterable[tuple[RunSettings, float]],
    seed_text: str,
    startup_trial_count: int,
) -> optuna.Study:
    """A study that has observed the score of each of `history`'s settings, seeded by `seed_text`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = zlib.crc32(seed_text.encode())
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_trial_count)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for settings, score in history:
        values = settings.to_flat_dict()
        params = {key: values[key] for key in distributions}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    return study


def read_stored_values(run: RunSpec, distributions: Mapping[str, BaseDistribution]) -> dict[str, Any]:
    """The searched values of a trial that has started, since another Optuna version could propose others.

    Raises:
        UserError: a stored value is outside its distribution.
    """
    if not any(
        (run.directory / name).exists() for name in (layout.CHECKPOINTS_DIRECTORY, layout.SUMMARY_FILE)
    ):
        return {}
    values = run_configs.read_config(run.directory).settings.to_flat_dict()
    for key, distribution in distributions.items():
        if isinstance(distribution, FloatDistribution):
            is_in_range = distribution.low <= values[key] <= distribution.high
        else:
            is_in_range = (
                isinstance(distribution, CategoricalDistribution) and values.get(key) in distribution.choices
            )
        if not is_in_range:
            raise UserError(
                f"{run.workdir} holds another search: {key} is {values.get(key)!r} in {run.directory.name}, "
                "outside the range searched now. Give another --workdir, or set the range back."
            )
    return {key: values[key] for key in distributions}
