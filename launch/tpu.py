"""Run a study on a new Cloud TPU VM or pod, which deletes itself afterwards."""

import argparse

import launcher
from gcloud import LaunchError
from instance import Instance

_DEFAULT_RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


class TpuInstance(Instance):
    jax_platform = "tpu"
    gcloud_group = ["compute", "tpus", "tpu-vm"]
    ssh_command = [*gcloud_group, "ssh"]
    list_zone_flag = "--zone"
    state_field = "state"
    collection_url_template = "https://tpu.googleapis.com/v2/projects/{project}/locations/{zone}/nodes"
    terminal_states = ("PREEMPTED", "TERMINATED")

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--type", required=True, help="accelerator type: v6e-1, v5litepod-16, ...")
        parser.add_argument("--runtime", help="TPU software version (default: derived from --type)")

    @property
    def description(self) -> str:
        return f"TPU {self.options.type}"

    @property
    def jax_extra(self) -> str:
        return "tpu"

    def make_hardware_flags(self) -> list[str]:
        runtime = self.options.runtime or _DEFAULT_RUNTIMES.get(self.options.type.partition("-")[0])
        if runtime is None:
            raise LaunchError(
                f"No software version is known for --type={self.options.type}. "
                f"Use a type that starts with {', '.join(_DEFAULT_RUNTIMES)}, or pass --runtime."
            )
        spot_flags = ["--spot"] if self.options.spot else []
        return [f"--accelerator-type={self.options.type}", f"--version={runtime}", *spot_flags]


if __name__ == "__main__":
    launcher.main(TpuInstance, __doc__)
