"""Benchmark cases: the implementation and workload that one measurement times."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

SCAN = "scan"
TORCH_VARIANT = "torch"  # Of our side: the PyTorch baseline's module, trained by our loop.
_PAPER_SEQ_LEN = 84


@dataclass(frozen=True)
class DeviceInfo:
    """A device and its measured peak rates."""

    platform: str
    name: str
    precision: str
    core_count: int
    peak_flops_per_second: float
    peak_bytes_per_second: float


@dataclass(frozen=True)
class BenchmarkCase:
    """One implementation on one workload."""

    device: str
    platform: str
    precision: str
    model: str  # A model name, or SCAN for Mamba's selective scan alone.
    width: int
    layers: int
    batch_size: int
    seq_len: int = 0  # SCAN only.
    run_count: int = 1
    side: str = "ours"  # "ours" is ltd-jax, "usual" is eager PyTorch, and "tuned" is optimized PyTorch.
    variant: str = "default"

    @property
    def label(self) -> str:
        workload = f"length {self.seq_len}" if self.model == SCAN else f"{self.run_count} runs"
        return f"{self.model}, width {self.width}, {workload}: {self.side} {self.variant}"

    @property
    def is_compiled(self) -> bool:
        """Whether the variant uses `torch.compile`."""
        return "compile" in self.variant

    @property
    def uses_cuda_graphs(self) -> bool:
        return "graphs" in self.variant

    @property
    def microbatch_size(self) -> int:
        """A variant such as `fused/16` accumulates gradients over microbatches of 16 examples."""
        return int(self.variant.partition("/")[2] or self.batch_size)

    def get_concurrent_run_count(self, core_count: int) -> int:
        """Return how many runs train at once. A CPU trains one per core, and would only queue the rest."""
        return min(self.run_count, core_count) if self.platform == "cpu" else self.run_count


def make_training_cases(
    base_case: BenchmarkCase, models: Sequence[str], widths: Sequence[int], run_counts: Sequence[int]
) -> Iterator[BenchmarkCase]:
    """Yield our case and its PyTorch baselines for each combination of model, width and run count."""
    for run_count, width, model in itertools.product(run_counts, widths, models):
        if base_case.platform == "cpu":
            microbatch_size = 16 if model == "mamba" else 32  # PyTorch's fastest measured power of two.
            tuned_variants = ["fused", f"fused/{microbatch_size}", f"compile/{microbatch_size}"]
        else:
            tuned_variants = ["graphs", "compile+graphs"]
        case = replace(base_case, model=model, width=width, run_count=run_count)
        yield case
        # The eager script trains its runs sequentially, so its throughput is that of one run.
        yield replace(case, side="usual", variant="eager", run_count=1)
        yield from (replace(case, side="tuned", variant=variant) for variant in tuned_variants)


def make_scan_cases(base_case: BenchmarkCase, seq_lens: Sequence[int]) -> Iterator[BenchmarkCase]:
    """Yield our two scan cases and their PyTorch baselines for each of `seq_lens`."""
    libraries = ["mambapy"] if base_case.platform == "cpu" else ["mambapy", "mamba_ssm"]
    for seq_len in seq_lens:
        # Keeps the token count of a batch roughly constant.
        batch_size = max(1, base_case.batch_size * _PAPER_SEQ_LEN // seq_len)
        case = replace(
            base_case, model=SCAN, precision="float32", layers=1, seq_len=seq_len, batch_size=batch_size
        )
        yield case
        yield replace(case, variant="associative")
        yield from (replace(case, side="tuned", variant=library) for library in libraries)
