"""python -m analysis.validate_gpu --minutes=9 --out=DIR"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

START_TIME = time.monotonic()


def _parse_flags(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m analysis.validate_gpu",
        description="Check the kernels, time and profile each model, then train Table 1. It resumes.",
        epilog="Any setting of the study can be overridden, as in --config.train.steps=1000.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="steps that it already holds are skipped")
    add("--minutes", type=float, default=9, help="the time limit (default: 9)")
    add("--config", default="paper", help="the study (default: paper)")
    add("--seeds", type=int, choices=[1, 2, 3], default=3, help="each adds about 3 MB to DIR (default: 3)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu rehearses it; give a small study")
    add("--benchmark-width", type=int, default=128, metavar="N", help="default: 128")
    add("--no-compile", action="store_true", help="leave out the baseline's torch.compile cases")
    add("--retry", action="store_true", help="repeat the steps that failed")
    return parser.parse_known_args(arguments)


def main(arguments: Sequence[str] | None = None, start_time: float | None = None) -> int:
    """Returns 0 if every step passed, 1 if any failed, and 75 if only the time limit left steps undone."""
    flags, overrides = _parse_flags(arguments)
    deadline = (start_time or time.monotonic()) + 60 * flags.minutes

    from analysis.validate_gpu.schedule import GpuValidation
    from ltd_jax.cli.overrides import build_config, parse_overrides
    from ltd_jax.errors import UserError

    try:
        return GpuValidation(flags, build_config(flags.config, parse_overrides(overrides)), deadline).run()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    import jax

    # This process only schedules the steps, and must leave the GPU to them.
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main(start_time=START_TIME))
