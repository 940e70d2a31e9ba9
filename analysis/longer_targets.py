"""Score a workdir's runs on targets longer than those of its test split, at in-distribution gaps.

python analysis/longer_targets.py WORKDIR OUT.csv
"""

import dataclasses
import sys

import jax
import pandas as pd
from etils import epath

import ltd_jax
from ltd_jax.evaluation.evaluator import get_shared_evaluator
from ltd_jax.evaluation.trained_model import TrainedModel
from ltd_jax.tasks import splits
from ltd_jax.workdir import records

LENGTH_RANGES = [(13, 21), (33, 64)]
EXAMPLE_COUNT = 250


def count_correct(trained_model: TrainedModel, min_length: int, max_length: int) -> int:
    """Count the correct completions of targets with `min_length` to `max_length` letters."""
    settings = dataclasses.replace(
        trained_model.settings.data,
        train_size=1,
        validation_size=1,
        test_size=4 * EXAMPLE_COUNT,
        max_length=min_length - 1,
        test_length=max_length,
    )
    test = splits.generate_splits(trained_model.task, settings).test
    examples = test[splits.get_regions(test, settings) == "length"]
    evaluator = get_shared_evaluator(trained_model.flat_model, jax.local_devices()[0], EXAMPLE_COUNT)
    return int(evaluator.score_examples(trained_model.flat_params, examples).is_correct.sum())


def main(workdir: str, output_path: str) -> None:
    rows = []
    for record in records.read_runs(epath.Path(workdir)):
        trained_model = ltd_jax.load(record.run_directory)
        for min_length, max_length in LENGTH_RANGES:
            rows.append(
                {
                    "task": record.task,
                    "model": record.label,
                    "seed": record.seed,
                    "lengths": f"{min_length}-{max_length}",
                    "correct": count_correct(trained_model, min_length, max_length),
                    "total": EXAMPLE_COUNT,
                }
            )
    pd.DataFrame(rows).to_csv(output_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
