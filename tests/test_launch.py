"""The cloud launchers and their startup script, run against fake programs."""

import contextlib
import json
import os
import py_compile
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from fake_gcloud import PROGRAMS
from tiny import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the startup script needs GNU tools")

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent
LAUNCH_DIRECTORY = PROJECT_DIRECTORY / "launch"
# PATH holds only these and the fakes, so no test can run a real gcloud, curl or systemctl.
REAL_PROGRAMS = "awk bash cp date env gzip mkdir rm sed seq sha256sum tar timeout touch".split()  # noqa: SIM905
INSTANCE_TYPES = {"tpu": "v6e-8", "gpu": "g2-standard-8"}
WHEEL_NAME = "ltd_jax-1-py3-none-any.whl"
STUDY_FLAGS = ["--config=paper", "--workdir=gs://bucket/study"]
SHELL_SPECIAL_ARGUMENTS = [
    "--config.model.options.note=a b  $HOME `id` $(id) 'x' \"y\" \\ * ;\n# SETTINGS\né",
    "",
]


@pytest.fixture(scope="module")
def program_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    # Compiled once, because the startup script calls curl dozens of times.
    py_compile.compile(Path(__file__).with_name("fake_gcloud.py"), directory / "fake_gcloud.pyc")
    scripts = {
        "fake": f"#!{os.path.realpath(sys.executable)} -S\nimport fake_gcloud\nfake_gcloud.main()\n",
        # The 60 s between log uploads become $FAKE_UPLOAD_INTERVAL, and every other sleep $FAKE_SLEEP.
        "sleep": "#!/bin/sh\n"
        '[ "$1" = 60 ] && set -- "${FAKE_UPLOAD_INTERVAL:-60}" || set -- "${FAKE_SLEEP:-0}"\n'
        f'exec {shutil.which("sleep")} "$1"\n',
    }
    for name, source in scripts.items():
        (directory / name).write_text(source)
        (directory / name).chmod(0o755)
    for name in PROGRAMS:
        (directory / name).symlink_to(directory / "fake")
    for name in REAL_PROGRAMS:
        (directory / name).symlink_to(shutil.which(name))
    return directory


class FakeCloud:
    """Runs the launchers in `client_directory` against the cloud state in `state_directory`."""

    def __init__(self, directory, program_directory):
        self.state_directory = directory / "cloud"
        self.client_directory = directory / "client"
        self.state_directory.mkdir()
        self.client_directory.mkdir()
        (self.client_directory / WHEEL_NAME).touch()
        self.environment = {
            "PATH": str(program_directory),
            "FAKE_CLOUD": str(self.state_directory),
            "LC_ALL": "C.UTF-8",
        }
        self.processes = []

    def start_process(self, command, **variables):
        """A lowercase `name` in `variables` sets $FAKE_NAME."""
        environment = self.environment | {
            key if key.isupper() else f"FAKE_{key.upper()}": str(value) for key, value in variables.items()
        }
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            command, cwd=self.client_directory, env=environment, text=True, start_new_session=True, **pipes
        )
        self.processes.append(process)
        return process

    def start_launcher(self, kind, *flags, study_flags=STUDY_FLAGS, uses_checkout=False, **variables):
        install_flags = [] if uses_checkout else [f"--install={WHEEL_NAME}"]
        flags = ["--zone=us-central1-a", f"--type={INSTANCE_TYPES[kind]}", *install_flags, *flags]
        # -S checks that the launchers need only the standard library.
        command = [sys.executable, "-S", LAUNCH_DIRECTORY / f"{kind}.py", *flags, "--", *study_flags]
        return self.start_process(command, **variables)

    def run_launcher(self, *arguments, stdin="y\n", **keywords):
        return wait_for_exit(self.start_launcher(*arguments, **keywords), stdin)

    def run_successful_launcher(self, *arguments, **keywords):
        result = self.run_launcher(*arguments, **keywords)
        assert result.returncode == 0, result.stderr
        return result

    def boot_host(self, host_index=0, **variables):
        return self.start_process(
            ["bash", self.state_directory / "startup.sh"],
            LTD_JAX_HOME=self.state_directory / f"host-{host_index}",
            host_index=host_index,
            **variables,
        )

    def get_calls(self, *prefix):
        path = self.state_directory / "calls"
        # The text after the last newline may be a partial write.
        calls = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [call for call in calls if call[: len(prefix)] == list(prefix)]

    def get_gcloud_calls(self, subcommand):
        return [call for call in self.get_calls("gcloud") if subcommand in call]

    def get_studies(self):
        return [call[1] for call in self.get_calls("study")]

    def get_object_path(self, name):
        return self.state_directory / (self.state_directory / "launch-directory").read_text() / name

    def read_host_file(self, name, host_index=0):
        path = self.get_object_path(f"host-{host_index}.{name}")
        return path.read_text().strip() if path.exists() else ""

    def has_instance(self):
        return (self.state_directory / "instance").exists()

    def update_instance(self, **fields):
        path = self.state_directory / "instance"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    def terminate_service(self):
        os.kill(int((self.state_directory / "service.pid").read_text()), signal.SIGTERM)


@pytest.fixture
def cloud(tmp_path, program_directory):
    cloud = FakeCloud(tmp_path, program_directory)
    yield cloud
    for process in cloud.processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_exit(process, stdin=""):
    stdout, stderr = process.communicate(stdin, timeout=60)
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def assert_launch_error(result, expected_message):
    assert result.returncode == 1
    assert expected_message in result.stderr.partition("error: ")[2]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck(cloud):
    cloud.run_successful_launcher("tpu")
    # In the generated script, shellcheck must report any variable that the launcher does not set.
    script_path = cloud.state_directory / "startup.sh"
    script_path.write_text(script_path.read_text().replace("# shellcheck disable=SC2154\n", ""))
    result = subprocess.run(
        ["shellcheck", script_path, *LAUNCH_DIRECTORY.glob("*.sh")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_documented_bucket_creation_disables_soft_delete():
    documentation = (PROJECT_DIRECTORY / "docs/cloud.md").read_text()
    commands = [
        line.split() for line in documentation.splitlines() if "gcloud storage buckets create" in line
    ]
    assert commands and all("--soft-delete-duration=0" in command for command in commands)


# The launchers.


@pytest.mark.parametrize("stdin", ["n\n", "\n", ""])
def test_nothing_is_created_or_uploaded_without_confirmation(cloud, stdin):
    result = cloud.run_launcher("tpu", "--spot", stdin=stdin)
    assert_launch_error(result, "Nothing was created")
    plan = result.stderr.partition("[y/N]")[0]
    assert all(text in plan for text in ["TPU v6e-8, spot", "us-central1-a", "my-project", "deletes itself"])
    assert not cloud.get_gcloud_calls("create") and not cloud.get_gcloud_calls("cp")


@pytest.mark.parametrize("kind", INSTANCE_TYPES)
def test_dry_run_prints_every_command_and_runs_none(cloud, kind):
    def mask_launch_id(command):
        launch_specific_markers = ("ltd-launch-", "/launch/", "--labels=")
        return [
            "..." if any(marker in argument for marker in launch_specific_markers) else argument
            for argument in command
        ]

    dry_run_output = cloud.run_successful_launcher(kind, "--project=p", "--dry-run", stdin="").stdout
    assert not cloud.get_calls()
    assert "-m ltd_jax.main" in dry_run_output
    lines = [line for line in dry_run_output.splitlines() if line.startswith("gcloud ")]
    commands = [mask_launch_id(shlex.split(line, comments=True)) for line in lines]

    launch_output = cloud.run_successful_launcher(kind, "--project=p", "--yes", stdin="").stdout
    assert len(cloud.get_calls()) == 4
    assert all(mask_launch_id(call) in commands for call in cloud.get_calls())
    assert "tail -n" in launch_output and "gs://bucket/study/report" in launch_output
    wait_for_exit(cloud.start_process(["bash", "-c", launch_output.partition("Delete the instance:")[2]]))
    assert not cloud.has_instance()


@pytest.mark.parametrize(
    "kind, flags, expected_texts, unexpected_texts",
    [
        ("tpu", ["--type=v5litepod-16", "--spot"], ["--version=v2-alpha-tpuv5-lite", "--spot"], []),
        ("tpu", ["--type=v9-8", "--runtime=r", "--create-flag=--network=n"], ["--network=n"], ["--spot"]),
        ("gpu", ["--max-hours=2"], ["--max-run-duration=135m", "action=DELETE"], ["SPOT"]),
        ("gpu", ["--keep"], ["--maintenance-policy=TERMINATE"], ["--max-run-duration", "DELETE"]),
        ("gpu", ["--keep", "--spot"], ["--provisioning-model=SPOT", "action=DELETE"], ["--max-run-duration"]),
        ("gpu", ["--type=n1-standard-8", "--accelerator=type=t4,count=2"], ["=type=t4,count=2"], []),
    ],
)
def test_flags_are_forwarded_to_gcloud(cloud, kind, flags, expected_texts, unexpected_texts):
    cloud.run_successful_launcher(kind, *flags)
    command = " ".join(*cloud.get_gcloud_calls("create"))
    assert all(text in command for text in expected_texts) and not any(
        text in command for text in unexpected_texts
    )


@pytest.mark.parametrize(
    "kind, flags, study_flags, expected_message",
    [
        ("gpu", [], ["--config=paper"], "deleted with the instance"),
        ("tpu", [], [*STUDY_FLAGS, "--workdir", "runs/local"], "deleted with the instance"),
        ("tpu", [], ["--config=paper", "--workdir=gs://bucket/a*"], "treats * as a special character"),
        ("tpu", [], STUDY_FLAGS[1:], "no --config"),
        ("tpu", [], [*STUDY_FLAGS, "--distributed"], "Omit --distributed"),
        ("tpu", [], [*STUDY_FLAGS, "--dry-run"], "Put it before the --"),
        ("tpu", [], [*STUDY_FLAGS, "--config.task=odd,gone.py:twice"], "gone.py does not exist"),
        ("tpu", [], [*STUDY_FLAGS, "--config.task=../mine.py:twice"], "relative path"),
        ("tpu", ["--sopt"], STUDY_FLAGS, "Unknown flag --sopt"),
        ("tpu", ["--name=My_TPU"], STUDY_FLAGS, "Invalid --name=My_TPU"),
        ("tpu", ["--type=v9-8"], STUDY_FLAGS, "pass --runtime"),
        ("tpu", ["--install=git+https://example.org/ltd-jax"], STUDY_FLAGS, "@REF"),
        ("tpu", ["--create-flag=--labels=a=b"], STUDY_FLAGS, "would override"),
        ("gpu", ["--type=n1-standard-8"], STUDY_FLAGS, "has no GPU"),
        ("gpu", ["--image=ubuntu"], STUDY_FLAGS, "PROJECT/FAMILY"),
    ],
)
def test_invalid_input_is_rejected_before_gcloud_runs(cloud, kind, flags, study_flags, expected_message):
    assert_launch_error(
        cloud.run_launcher(kind, "--project=p", *flags, study_flags=study_flags), expected_message
    )
    assert not cloud.get_calls()


@pytest.mark.parametrize(
    "kind, fault, expected_message",
    [
        ("gpu", "no-project", "Pass --project"),
        ("gpu", "no-bucket", "gs://bucket not found"),
        ("gpu", "quota", "insufficient quota"),
        ("gpu", "gpu-capacity", "Try again later"),
        ("tpu", "tpu-capacity", "Try again later"),
        ("tpu", "partial-create", "internal error"),
        ("tpu", "no-state-report", "cannot write to gs://bucket/study"),
        ("gpu", "no-state-report", "matched no objects"),
        ("gpu", "startup-failure", "the last log line"),
    ],
)
def test_failed_launch_reports_cause_and_leaves_no_instance(cloud, kind, fault, expected_message):
    assert_launch_error(cloud.run_launcher(kind, "--boot-minutes=0.001", fault=fault), expected_message)
    assert not cloud.has_instance()


def test_missing_gcloud_is_reported(cloud):
    assert_launch_error(cloud.run_launcher("tpu", PATH=cloud.client_directory), "gcloud is not on PATH")


@pytest.mark.parametrize(
    "flags, fault", [([], "startup-failure delete-unavailable"), (["--keep"], "startup-failure")]
)
def test_undeleted_instance_is_reported(cloud, flags, fault):
    assert "MAY STILL BE RUNNING" in cloud.run_launcher("tpu", *flags, fault=fault).stderr
    assert cloud.has_instance()


def test_sigint_deletes_instance(cloud):
    process = cloud.start_launcher("tpu", "--yes", fault="no-state-report")
    wait_until(lambda: cloud.get_gcloud_calls("cat"))
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process).returncode == 130
    assert not cloud.has_instance()


def test_name_conflict_during_creation_does_not_delete_other_instance(cloud):
    assert_launch_error(cloud.run_launcher("gpu", fault="name-conflict"), "already in use")
    assert cloud.has_instance()


@pytest.mark.parametrize(
    "kind, fields, expected_message",
    [
        ("tpu", {}, "is READY from an earlier launch"),
        ("gpu", {"status": "TERMINATED"}, "is TERMINATED from an earlier launch"),
        ("tpu", {"state": "PREEMPTED", "labels": {}}, "already in use"),
    ],
)
def test_existing_instance_is_not_modified(cloud, kind, fields, expected_message):
    cloud.run_successful_launcher(kind)
    cloud.update_instance(**fields)
    assert_launch_error(cloud.run_launcher(kind), expected_message)
    assert len(cloud.get_gcloud_calls("create")) == 1 and not cloud.get_gcloud_calls("delete")


def test_repeated_command_replaces_preempted_tpu(cloud):
    cloud.run_successful_launcher("tpu", "--spot")
    cloud.update_instance(state="PREEMPTED")
    assert "will be deleted first" in cloud.run_launcher("tpu", "--spot", stdin="n\n").stderr
    assert not cloud.get_gcloud_calls("delete")
    cloud.run_successful_launcher("tpu", "--spot")
    assert len(cloud.get_gcloud_calls("delete")) == 1 and len(cloud.get_gcloud_calls("create")) == 2


def test_checkout_bundle_contains_only_build_inputs_and_lock(cloud):
    cloud.run_successful_launcher("tpu", uses_checkout=True)
    with tarfile.open(cloud.get_object_path("bundle.tar.gz")) as tar:
        names = tar.getnames()
    assert {"package/pyproject.toml", "package/ltd_jax/__init__.py", "package/configs"} <= set(names)
    assert {"lock/uv.lock", "lock/pyproject.toml"} <= set(names)
    assert not any(marker in name for name in names for marker in ["__pycache__", ".git/", "package/tests"])


# The startup script.


def test_study_receives_arguments_verbatim_and_instance_is_deleted_last(cloud):
    uploaded_files = ["helpers/layers.py", "my $models/mine.py", "study.py"]
    for name in [*uploaded_files, "unrelated.py"]:
        (cloud.client_directory / name).parent.mkdir(exist_ok=True)
        (cloud.client_directory / name).touch()
    study_flags = [
        "--config",
        "study.py:mamba",
        "--config.model.name=lstm,my $models/mine.py:Gru",
        *SHELL_SPECIAL_ARGUMENTS,
    ]
    study_flags.append("--workdir=gs://bucket/my $study/")
    cloud.run_successful_launcher(
        "gpu", "--name=box", "--file=helpers", "--package=einops >= 0.8", study_flags=study_flags
    )
    assert wait_for_exit(cloud.boot_host(fault="no-pip")).returncode == 0

    [study] = cloud.get_studies()
    assert study["arguments"] == ["-m", "ltd_jax.main", *study_flags]
    assert study["files"] == uploaded_files
    assert study["JAX_PLATFORMS"] == "cuda,cpu"
    wheel_path = cloud.state_directory / "host-0/bundle/package" / WHEEL_NAME
    assert wheel_path.exists() and (cloud.state_directory / "has-pip").exists()
    locked_install, package_install = cloud.get_calls("uv", "pip")
    assert locked_install[-1] == f"ltd-jax[cuda13,gcs] @ {wheel_path}"
    assert (cloud.state_directory / "constraints").read_text() == (PROJECT_DIRECTORY / "uv.lock").read_text()
    assert package_install[-2:] == [locked_install[-1], "einops >= 0.8"]
    assert "--constraint" not in package_install
    python_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
    assert python_version in cloud.get_calls("uv", "venv")[0]
    assert "step 1" in cloud.read_host_file("log") and "has finished" in cloud.read_host_file("log")
    assert cloud.read_host_file("state") == "ended 0"
    url = "https://compute.googleapis.com/compute/v1/projects/my-project/zones/us-central1-a/instances/box"
    assert cloud.get_calls()[-1] == ["deleted", url]


@pytest.mark.parametrize(
    "variables, exit_status, expected_message",
    [
        ({"study": 3}, 3, "Failed with status 3"),
        ({"fault": "install"}, 1, "No solution found"),
        ({"fault": "no-driver"}, 1, "no working NVIDIA driver"),
    ],
)
def test_failure_uploads_log_and_deletes_instance(cloud, variables, exit_status, expected_message):
    cloud.run_successful_launcher("gpu")
    wait_for_exit(cloud.boot_host(**variables))
    assert expected_message in cloud.read_host_file("log")
    assert cloud.read_host_file("state") == f"ended {exit_status}"
    assert cloud.get_calls("deleted")


def test_bundle_with_wrong_checksum_is_not_installed(cloud):
    cloud.run_successful_launcher("gpu")
    tarfile.open(cloud.get_object_path("bundle.tar.gz"), "w:gz").close()
    wait_for_exit(cloud.boot_host())
    assert cloud.get_calls("deleted") and not cloud.get_calls("uv")


def test_no_study_starts_without_bucket_access(cloud):
    cloud.run_successful_launcher("gpu")
    wait_for_exit(cloud.boot_host(fault="no-bucket-access"))
    assert cloud.get_calls("deleted") and not cloud.get_studies()


def test_missing_delete_permission_is_logged_and_instance_powers_off(cloud):
    cloud.run_successful_launcher("gpu")
    wait_for_exit(cloud.boot_host(fault="no-delete-permission"))
    assert "roles/compute.instanceAdmin.v1" in cloud.read_host_file("log")
    assert cloud.read_host_file("state") == "ended 1"
    assert cloud.get_calls("systemctl", "poweroff") and not cloud.get_studies()


def test_failed_permission_check_starts_no_study(cloud):
    cloud.run_successful_launcher("gpu")
    wait_for_exit(cloud.boot_host(fault="api-unavailable"))
    assert "HTTP status 503" in cloud.read_host_file("log") and not cloud.get_studies()


def test_keep_flag_skips_deletion_and_permission_check(cloud):
    source = "git+https://example.org/ltd-jax@v1"
    cloud.run_successful_launcher("tpu", "--keep", f"--install={source}")
    assert wait_for_exit(cloud.boot_host(fault="no-delete-permission")).returncode == 0
    assert cloud.get_calls("uv", "pip")[0][-1] == f"ltd-jax[tpu,gcs] @ {source}"
    assert cloud.get_studies()[0]["arguments"][2:] == STUDY_FLAGS
    assert not any("DELETE" in call or "poweroff" in call for call in cloud.get_calls())


def test_shutdown_waits_for_checkpoint_and_reboot_resumes(cloud):
    cloud.run_successful_launcher("gpu", "--spot")
    service = cloud.boot_host(study="wait", upload_interval=0.3)
    wait_until(lambda: cloud.get_studies() and "step 1" in cloud.read_host_file("log"))
    cloud.terminate_service()
    assert wait_for_exit(service).returncode == 75
    assert "saved after 1 signal" in cloud.read_host_file("log")
    assert not cloud.get_calls("deleted")

    assert wait_for_exit(cloud.boot_host()).returncode == 0
    assert len(cloud.get_studies()) == 2 and len(cloud.get_calls("uv", "pip")) == 1
    assert cloud.get_calls("deleted")


def test_time_limit_saves_study_and_deletes_instance(cloud):
    cloud.run_successful_launcher("gpu", "--max-hours=0.0001")
    assert wait_for_exit(cloud.boot_host(study="wait")).returncode == 75
    assert "saved after 1 signal" in cloud.read_host_file("log")
    assert cloud.get_calls("deleted")


def test_pod_waits_for_all_hosts_before_start_and_deletion(cloud):
    def get_host_0_poll_count():
        return sum(
            "PUT" not in call and call[-1].endswith("host-0.state") for call in cloud.get_calls("curl")
        )

    cloud.run_successful_launcher("tpu", "--name=pod")
    fast_host = cloud.boot_host(1, host_count=2, sleep=0.05)
    wait_until(lambda: get_host_0_poll_count() >= 2)
    assert not cloud.get_studies()

    slow_host = cloud.boot_host(0, host_count=2, sleep=0.05, study="wait")
    wait_until(
        lambda: cloud.read_host_file("state", host_index=1) == "ended 0" and len(cloud.get_studies()) == 2
    )
    # More polls than a failed host makes before it times out.
    min_poll_count = get_host_0_poll_count() + 21
    wait_until(lambda: get_host_0_poll_count() >= min_poll_count or fast_host.poll() is not None)
    assert not cloud.get_calls("deleted")

    (cloud.state_directory / "release").touch()
    assert wait_for_exit(slow_host).returncode == wait_for_exit(fast_host).returncode == 0
    assert [study["arguments"][2:] for study in cloud.get_studies()] == [[*STUDY_FLAGS, "--distributed"]] * 2
    url = "https://tpu.googleapis.com/v2/projects/my-project/locations/us-central1-a/nodes/pod"
    assert cloud.get_calls("deleted", url)


def test_failed_host_deletes_pod_after_timeout(cloud):
    cloud.run_successful_launcher("tpu")
    wait_for_exit(cloud.boot_host(1, host_count=2, fault="install"))
    assert "No solution found" in cloud.read_host_file("log", host_index=1)
    assert cloud.get_calls("deleted")
