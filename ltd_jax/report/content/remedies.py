"""The remedies that the experiments under analysis/ support. The tests recompute each figure from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# In analysis/results/generalise, by cause and task: the accuracy of `pointer`, and the best accuracy among
# the paper's five models, in region "gap" or "length". A task is listed if `pointer` leads by 10 points.
POINTER_RESULTS = {
    "distance": {"rev": (99.6, 81.5), "even": (96.1, 60.9), "pal": (99.5, 50.6)},
    "length": {
        "base": (100.0, 77.5),
        "rev": (99.2, 57.8),
        "even": (96.4, 23.9),
        "pal": (46.9, 0.1),
        "case": (100.0, 79.8),
        "dyck": (90.6, 15.2),
    },
}


@dataclass(frozen=True)
class RecipeRemedy:
    """A remedy for `not_learned`: changing the setting `key` from `old_value` raised validation accuracy."""

    description: str
    key: str
    old_value: Any
    settings: Mapping[str, Any]  # Of the better trial.
    accuracies: tuple[float, float]  # The best with `old_value`, and that of the better trial.


def _make_muon_remedy(adamw_accuracy: float, muon_accuracy: float) -> RecipeRemedy:
    settings = {"train.optimizer": "muon", "train.learning_rate": 0.01, "train.curriculum_fraction": 0.5}
    return RecipeRemedy("Muon", "train.optimizer", "adamw", settings, (adamw_accuracy, muon_accuracy))


# From the trials of 1,600 steps in analysis/recipes.csv, by task and model.
RECIPE_REMEDIES = {
    ("case", "lstm"): _make_muon_remedy(7.7, 30.2),
    ("case", "transformer"): _make_muon_remedy(7.0, 98.6),
    ("case", "transformer_nope"): _make_muon_remedy(20.8, 99.6),
    ("case", "mamba"): _make_muon_remedy(13.8, 28.5),
    ("even", "lstm_attention"): RecipeRemedy(
        "A length curriculum",
        "train.curriculum_fraction",
        0.0,
        {"train.optimizer": "muon", "train.learning_rate": 0.03, "train.curriculum_fraction": 0.5},
        (45.4, 100.0),
    ),
}
