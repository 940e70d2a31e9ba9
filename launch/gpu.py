"""Run a study on a new Compute Engine GPU VM, which deletes itself afterwards."""

import argparse

import launcher
from gcloud import LaunchError
from instance import Instance

# Includes the driver; JAX's wheels provide the CUDA libraries.
_DEFAULT_IMAGE = "ubuntu-os-accelerator-images/ubuntu-accelerator-2404-amd64-with-nvidia-580"
# Compute Engine's time limit expires this long after the study's, so that the study has saved by then.
_SHUTDOWN_MARGIN_MINUTES = 15


class GpuInstance(Instance):
    jax_platform = "cuda"
    gcloud_group = ["compute", "instances"]
    ssh_command = ["compute", "ssh"]
    list_zone_flag = "--zones"
    state_field = "status"
    collection_url_template = (
        "https://compute.googleapis.com/compute/v1/projects/{project}/zones/{zone}/instances"
    )

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--type", required=True, help="machine type: g2-standard-8, a2-highgpu-1g, ...")
        parser.add_argument("--accelerator", help="GPUs for an N1 machine: type=nvidia-tesla-t4,count=1")
        parser.add_argument("--image", default=_DEFAULT_IMAGE, help="PROJECT/FAMILY (default: %(default)s)")
        parser.add_argument("--cuda", choices=["12", "13"], default="13", help="CUDA version (default: 13)")

    @property
    def description(self) -> str:
        accelerator_suffix = f" with {self.options.accelerator}" if self.options.accelerator else ""
        return f"GPU VM {self.options.type}{accelerator_suffix}"

    @property
    def jax_extra(self) -> str:
        return f"cuda{self.options.cuda}"

    def make_hardware_flags(self) -> list[str]:
        options = self.options
        if not (options.accelerator or options.type.startswith(("a", "g"))):
            raise LaunchError(
                f"--type={options.type} has no GPU. Choose an A or G series type, such as g2-standard-8, "
                "or attach one to an N1 with --accelerator=type=nvidia-tesla-t4,count=1."
            )
        image_project, _, image_family = options.image.partition("/")
        if not (image_project and image_family):
            raise LaunchError(f"Invalid --image={options.image}: expected PROJECT/FAMILY.")
        flags = [
            f"--machine-type={options.type}",
            f"--image-project={image_project}",
            f"--image-family={image_family}",
            "--boot-disk-size=100GB",
            "--maintenance-policy=TERMINATE",  # A GPU instance cannot live-migrate.
        ]
        if options.accelerator:
            flags.append(f"--accelerator={options.accelerator}")
        if options.spot:
            flags.append("--provisioning-model=SPOT")
        if not options.keep:
            max_minutes = round(options.max_hours * 60) + _SHUTDOWN_MARGIN_MINUTES
            flags.append(f"--max-run-duration={max_minutes}m")
        if options.spot or not options.keep:
            flags.append("--instance-termination-action=DELETE")
        return flags


if __name__ == "__main__":
    launcher.main(GpuInstance, __doc__)
