"""The base class of TPU and GPU instances: the gcloud commands that list, create and delete one."""

import abc
import argparse
import json
from pathlib import Path
from typing import ClassVar, NamedTuple

import gcloud

# On the instance. Holds the installation and the log.
INSTALL_DIRECTORY = "/opt/ltd-jax"
_LAUNCH_ID_LABEL = "ltd-jax-launch"


class InstanceStatus(NamedTuple):
    state: str
    launch_id: str | None  # None if no launcher created the instance.


class Instance(abc.ABC):
    """The instance that the launcher's `options` describe. It need not exist."""

    jax_platform: ClassVar[str]
    gcloud_group: ClassVar[list[str]]
    ssh_command: ClassVar[list[str]]
    list_zone_flag: ClassVar[str]
    state_field: ClassVar[str]
    collection_url_template: ClassVar[str]
    # In these states the instance cannot restart, but its name is still reserved.
    terminal_states: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.name: str = options.name
        self._resource_arguments = [self.name, f"--project={options.project}", f"--zone={options.zone}"]

    @staticmethod
    @abc.abstractmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Add `--type` and the other flags of this accelerator to `parser`."""

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """The hardware, as shown in the launch plan."""

    @property
    @abc.abstractmethod
    def jax_extra(self) -> str:
        """The extra of ltd-jax that installs JAX for this accelerator."""

    @abc.abstractmethod
    def make_hardware_flags(self) -> list[str]:
        """Return the accelerator's flags for gcloud's `create`. Raises LaunchError on invalid options."""

    @property
    def collection_url(self) -> str:
        """The REST collection through which the instance deletes itself."""
        return self.collection_url_template.format(project=self.options.project, zone=self.options.zone)

    @property
    def delete_command(self) -> list[str]:
        return [*self.gcloud_group, "delete", *self._resource_arguments, "--quiet"]

    @property
    def follow_log_command(self) -> list[str]:
        return [
            *self.ssh_command,
            *self._resource_arguments,
            f"--command=tail -n 100 -F {INSTALL_DIRECTORY}/log",
        ]

    @property
    def list_command(self) -> list[str]:
        location_flags = [f"--project={self.options.project}", f"{self.list_zone_flag}={self.options.zone}"]
        return [*self.gcloud_group, "list", *location_flags, "--format=json"]

    def make_create_command(self, launch_id: str, startup_script_path: Path) -> list[str]:
        """Return the gcloud arguments that create the instance, labeled with `launch_id`.

        Raises:
            LaunchError: The hardware options are invalid, or a `--create-flag` repeats a generated flag.
        """
        service_account = self.options.service_account
        command = [
            *self.gcloud_group,
            "create",
            *self._resource_arguments,
            *self.make_hardware_flags(),
            *([f"--service-account={service_account}"] if service_account else []),
            # The default scopes of a GPU VM allow neither writing to a bucket nor deleting the instance.
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            f"--labels={_LAUNCH_ID_LABEL}={launch_id}",
            f"--metadata-from-file=startup-script={startup_script_path}",
        ]
        # gcloud uses the last value of a repeated flag, which would contradict the printed plan.
        generated_flags = {argument.partition("=")[0] for argument in command}
        for flag in self.options.create_flag:
            if flag.partition("=")[0] in generated_flags:
                raise gcloud.LaunchError(
                    f"--create-flag={flag} would override a flag that the launcher sets."
                )
        return [*command, *self.options.create_flag]

    def fetch_status(self) -> InstanceStatus | None:
        """Return the status of the instance with this name, or None if there is none."""
        for resource in json.loads(gcloud.run_command(self.list_command)):
            if resource["name"].rpartition("/")[2] == self.name:
                launch_id = resource.get("labels", {}).get(_LAUNCH_ID_LABEL)
                return InstanceStatus(resource[self.state_field], launch_id)
        return None
