"""Assigns a colorblind-safe color and a marker to each model and each task."""

import itertools
from collections.abc import Iterable, Sequence

from matplotlib.colors import to_hex, to_rgb

from ltd_jax.report import paper
from ltd_jax.report.content.elements import LineStyle
from ltd_jax.report.statistics.comparisons import group_by, group_by_label, group_by_task
from ltd_jax.report.statistics.seed_groups import SeedGroup

# Models use Okabe and Ito's palette, then two of Paul Tol's colors. Tasks use Tol's "muted" scheme.
_MODEL_COLORS = "#E69F00 #D55E00 #56B4E9 #0072B2 #009E73 #CC79A7 #222222 #882255 #999933"
_TASK_COLORS = "#332288 #88CCEE #44AA99 #CC6677 #117733 #DDCC77 #AA4499 #999933 #882255 #222222 #888888"
_MARKERS = "os^vDPX<>h"


class Palette:
    """Line styles by task and by model label.

    The paper's tasks and models have the same style in every report. Variants are shades of their model.
    """

    def __init__(self, groups: Sequence[SeedGroup]) -> None:
        self.task_styles = _assign_styles(group_by_task(groups), paper.TASKS, _TASK_COLORS.split())
        representatives = [label_groups[0] for label_groups in group_by_label(groups).values()]
        models = [group.model for group in representatives]
        self.model_styles = _assign_styles(models, paper.MODELS, _MODEL_COLORS.split())
        variant_groups = [group for group in representatives if group.variant]
        for model, variants in group_by(variant_groups, lambda group: group.model).items():
            style = self.model_styles[model]
            for index, group in enumerate(variants):
                darkness = 0.9 * index / (len(variants) - 1) - 0.45 if len(variants) > 1 else -0.3
                marker = _MARKERS[(_MARKERS.index(style.marker) + index + 1) % len(_MARKERS)]
                self.model_styles[group.label] = LineStyle(_shade_color(style.color, darkness), marker)


def _assign_styles(
    names: Iterable[str], paper_names: Sequence[str], colors: Sequence[str]
) -> dict[str, LineStyle]:
    extra_colors = itertools.cycle(colors[len(paper_names) :])
    return {
        name: LineStyle(
            colors[index] if name in paper_names else next(extra_colors), _MARKERS[index % len(_MARKERS)]
        )
        for index, name in enumerate(dict.fromkeys([*paper_names, *names]))
    }


def _shade_color(color: str, darkness: float) -> str:
    """Blend `color` toward black, or toward white if `darkness` is negative."""
    target, weight = float(darkness < 0), abs(darkness)
    red, green, blue = (channel + weight * (target - channel) for channel in to_rgb(color))
    return to_hex((red, green, blue))
