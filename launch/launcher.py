"""One launch: print the plan, confirm, create the instance, and wait for its first state report."""

import hashlib
import math
import secrets
import shlex
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

import bundle
import flags
import gcloud
from gcloud import LaunchError, format_command
from instance import INSTALL_DIRECTORY, Instance

_POLL_INTERVAL_SECONDS = 10


class Launch:
    """The launch of `instance`. The constructor writes its bundle and script to `staging_directory`."""

    def __init__(self, instance: Instance, staging_directory: Path) -> None:
        self._instance = instance
        self._options = options = instance.options
        self._launch_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)
        self._launch_uri = launch_uri = f"{options.workdir}/launch/{self._launch_id}"
        self._archive_path = archive_path = staging_directory / "bundle.tar.gz"
        self._script_path = staging_directory / "startup.sh"

        self._upload_command = ["storage", "cp", str(archive_path), f"{launch_uri}/{archive_path.name}"]
        self._create_command = instance.make_create_command(self._launch_id, self._script_path)
        self._read_state_command = ["storage", "cat", f"{launch_uri}/host-0.state"]
        self._read_log_command = ["storage", "cat", f"{launch_uri}/host-0.log"]

        self._package = bundle.resolve_package(options.install)
        python_files = bundle.find_python_files(options.study_arguments)
        self._user_members = bundle.get_user_members([*python_files, *options.file])
        self._lock_members = bundle.get_lock_members()
        bundle.write_archive(archive_path, self._package.members | self._lock_members | self._user_members)
        self._script_path.write_bytes(self._render_startup_script().encode())

    def print_dry_run(self) -> None:
        """Print the plan, the startup script and every command that `start_instance` would run."""
        instance = self._instance
        print(f"{self._format_plan()}\n")
        print(f"# {self._script_path}, which each host runs as root\n{self._script_path.read_text()}")
        print(f"# Commands\n{format_command(instance.list_command)}\n{format_command(self._upload_command)}")
        if instance.terminal_states:
            print(f"{format_command(instance.delete_command)}  # only if an earlier launch was preempted")
        print(format_command(self._create_command))
        print(f"{format_command(self._read_state_command)}  # until the instance reports its state")
        print(f"\n{self._format_next_steps()}")

    def start_instance(self) -> None:
        """Create the instance and wait until it reports. A failure or Ctrl-C deletes it, unless `--keep`.

        Raises:
            LaunchError: The name is in use, the user declined, or the instance failed to start.
        """
        instance = self._instance
        is_replacing = self._check_existing_instance()
        _log_status(self._format_plan())
        if is_replacing:
            _log_status(
                f"The existing {instance.name} was preempted or terminated, and will be deleted first."
            )
        if not self._options.yes:
            _confirm_creation()
        gcloud.run_command(self._upload_command)
        if is_replacing:
            gcloud.run_command(instance.delete_command)
        try:
            _log_status("Creating the instance. This takes a few minutes; Ctrl-C cancels.")
            gcloud.run_command(self._create_command)
            self._wait_for_state_report()
        except LaunchError:
            self._delete_instance()
            raise
        except KeyboardInterrupt:
            self._delete_instance()
            _log_status(
                f"The create request may still complete. Check: {format_command(instance.list_command)}"
            )
            raise
        print(f"{instance.name} is running; you can close this terminal.\n{self._format_next_steps()}")

    def _render_startup_script(self) -> str:
        options, instance = self._options, self._instance
        bucket_path = urllib.parse.quote(self._launch_uri.removeprefix("gs://"))
        variables = {
            "default_install_directory": INSTALL_DIRECTORY,
            "launch_url": f"https://storage.googleapis.com/{bucket_path}",
            "bundle_sha256": hashlib.sha256(self._archive_path.read_bytes()).hexdigest(),
            "collection_url": instance.collection_url,
            "instance_name": instance.name,
            "unused_instance_name": f"ltd-unused-{self._launch_id}",
            "jax_platform": instance.jax_platform,
            "extras": f"{instance.jax_extra},gcs",
            "package_source": self._package.source,
            "max_seconds": str(math.ceil(options.max_hours * 3600)),
            "keep_instance": str(options.keep).lower(),
        }
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        lines.append(f"extra_packages=({shlex.join(options.package)})")
        lines.append(f"study_arguments=({shlex.join(options.study_arguments)})")
        template = Path(__file__).with_name("startup.sh").read_text(encoding="utf-8")
        return template.replace("# SETTINGS\n", "\n".join(lines) + "\n")

    def _format_plan(self) -> str:
        options = self._options
        lifetime = "keeps running, and is billed, until you delete it" if options.keep else "deletes itself"
        return _format_table(
            {
                "Instance": f"{self._instance.description}, {'spot' if options.spot else 'on demand'}",
                "Name": f"{self._instance.name}, in {options.zone}",
                "Billed to": options.project,
                "Install": options.install or str(bundle.CHECKOUT_DIRECTORY),
                "Libraries": f"pinned by {bundle.LOCK_PATH}" if self._lock_members else "latest (no uv.lock)",
                "User files": shlex.join(map(str, self._user_members.values())) or "none",
                "Study": shlex.join(options.study_arguments),
                "Time limit": f"{options.max_hours:g} hours",
                "Afterwards": f"the instance {lifetime}",
                "Command": format_command(self._create_command),
            }
        )

    def _format_next_steps(self) -> str:
        commands = {
            "Follow the log": self._instance.follow_log_command,
            "Read the saved log": self._read_log_command,
            "Read the exit status": self._read_state_command,
            "Download the report": ["storage", "cp", "--recursive", f"{self._options.workdir}/report", "."],
            "Delete the instance": self._instance.delete_command,
        }
        return _format_table({purpose: format_command(command) for purpose, command in commands.items()})

    def _check_existing_instance(self) -> bool:
        """Return whether a terminated instance of an earlier launch has the name. Raises on any other."""
        instance = self._instance
        status = instance.fetch_status()
        if status is None:
            return False
        if status.launch_id is None:
            raise LaunchError(
                f"The instance name {instance.name} is already in use. Pass a different --name."
            )
        if status.state not in instance.terminal_states:
            raise LaunchError(
                f"{instance.name} is {status.state} from an earlier launch, so nothing was started.\n"
                f"Follow its log: {format_command(instance.follow_log_command)}\n"
                f"Or delete it, and launch again: {format_command(instance.delete_command)}"
            )
        return True

    def _wait_for_state_report(self) -> None:
        """An instance reports its state only after checking that it has permission to delete itself."""
        options = self._options
        deadline = time.monotonic() + options.boot_minutes * 60
        while True:
            try:
                state = gcloud.run_command(self._read_state_command).strip()
                break
            except LaunchError as error:  # Expected until the instance has written its state.
                last_error = error
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise LaunchError(
                    f"The instance did not report its state within {options.boot_minutes:g} minutes. "
                    f"Most likely its service account cannot write to {options.workdir}: grant it "
                    "roles/storage.objectAdmin on the bucket. If it boots slowly, increase --boot-minutes.\n"
                    f"The last attempt to read its state: {last_error}"
                )
            time.sleep(min(_POLL_INTERVAL_SECONDS, remaining_seconds))
        if state.startswith("ended") and state != "ended 0":
            log = gcloud.run_command(self._read_log_command).strip()
            raise LaunchError(f"The instance stopped during startup. Its log:\n{log}")

    def _delete_instance(self) -> None:
        """Delete the instance only if this launch created it, which even a failed `create` may have done."""
        instance = self._instance
        try:
            status = instance.fetch_status()
            if status is None or status.launch_id != self._launch_id:
                return
            if not self._options.keep:
                _log_status(f"Deleting {instance.name}.")
                gcloud.run_command(instance.delete_command)
                return
        except (LaunchError, KeyboardInterrupt):
            pass
        delete_command = format_command(instance.delete_command)
        _log_status(f"{instance.name} MAY STILL BE RUNNING AND BILLED. Delete it: {delete_command}")


def _log_status(message: str) -> None:
    print(message, file=sys.stderr)


def _format_table(rows: dict[str, str]) -> str:
    label_width = max(map(len, rows)) + 2
    return "\n".join(f"  {label + ':':{label_width}}{value}" for label, value in rows.items())


def _confirm_creation() -> None:
    print("Create this instance? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise LaunchError("Nothing was created. Answer y, or pass --yes in a script.")


def _get_default_project(is_dry_run: bool) -> str:
    command = ["config", "get", "project"]
    if is_dry_run:
        print(f"{format_command(command)}  # prints PROJECT\n")
        return "PROJECT"
    if project := gcloud.run_command(command).strip():
        return project
    raise LaunchError("gcloud has no default project. Pass --project.")


def main(instance_class: type[Instance], description: str) -> None:
    """Launch an instance of `instance_class` from `sys.argv`. `description` heads the `--help` text."""
    try:
        options = flags.parse_flags(instance_class, description, sys.argv[1:])
        options.project = options.project or _get_default_project(options.dry_run)
        with tempfile.TemporaryDirectory(prefix="ltd-launch-") as staging_directory:
            launch = Launch(instance_class(options), Path(staging_directory))
            if options.dry_run:
                launch.print_dry_run()
            else:
                launch.start_instance()
    except LaunchError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        _log_status("Cancelled.")
        sys.exit(130)
