"""Fakes of gcloud and of every program through which the startup script has side effects.

The name in `sys.argv[0]` selects the program. The cloud's state is in the directory $FAKE_CLOUD, $FAKE_FAULT
lists the injected faults, and every call is appended to $FAKE_CLOUD/calls.
"""

import json
import os
import sys
import time

PROGRAMS = ["gcloud", "curl", "systemd-run", "systemctl", "apt-get", "python3", "git", "nvidia-smi"]
CLOUD_DIRECTORY = os.environ.get("FAKE_CLOUD", "")
FAULTS = os.environ.get("FAKE_FAULT", "").split()

SHARED_FLAGS = "project zone scopes labels metadata-from-file service-account network"
CREATE_FLAGS = {
    "tpu": f"{SHARED_FLAGS} accelerator-type version spot",
    "gpu": f"{SHARED_FLAGS} machine-type image-project image-family boot-disk-size maintenance-policy "
    "accelerator provisioning-model max-run-duration instance-termination-action",
}
CREATE_ERRORS = {
    "quota": "Quota 'NVIDIA_L4_GPUS' exceeded.  Limit: 0.0 in region us-central1.",
    "tpu-capacity": 'There is no more capacity in the zone "us-central1-a"',
    "gpu-capacity": "code: ZONE_RESOURCE_POOL_EXHAUSTED",
    "name-conflict": "The resource already exists",
    "partial-create": "An internal error has occurred",
}


def read_file(path):
    with open(os.path.join(CLOUD_DIRECTORY, path), "rb") as file:
        return file.read()


def write_file(path, content):
    path = os.path.join(CLOUD_DIRECTORY, path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    os.replace(file.name, path)


def has_file(path):
    return os.path.exists(os.path.join(CLOUD_DIRECTORY, path))


def record_call(*call):
    with open(os.path.join(CLOUD_DIRECTORY, "calls"), "a") as calls:
        calls.write(json.dumps(call) + "\n")


def exit_on_fault(fault, message):
    if fault in FAULTS:
        sys.exit(message)


def get_option(arguments, name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


def run_gcloud(arguments):
    positionals = [argument for argument in arguments if not argument.startswith("--")]
    flags = dict(argument[2:].partition("=")[::2] for argument in arguments if argument.startswith("--"))
    match positionals:
        case ["config", "get", "project"]:
            print("" if "no-project" in FAULTS else "my-project")
        case ["storage", "cp", source, target]:
            exit_on_fault("no-bucket", "ERROR: gs://bucket not found: 404.")
            write_file(target.removeprefix("gs://"), read_file(source))
            write_file("launch-directory", os.path.dirname(target.removeprefix("gs://")))
        case ["storage", "cat", source]:
            if not has_file(source.removeprefix("gs://")):
                sys.exit("ERROR: The following URLs matched no objects or files")
            sys.stdout.buffer.write(read_file(source.removeprefix("gs://")))
        case ["compute", "tpus", "tpu-vm", *action]:
            run_compute("tpu", action, flags)
        case ["compute", "instances", *action]:
            run_compute("gpu", action, flags)
        case _:
            sys.exit(f"ERROR: Invalid choice: {positionals}")


def run_compute(kind, action, flags):
    match action:
        case ["list"]:
            assert set(flags) == {"project", "zone" if kind == "tpu" else "zones", "format"}
            print(f"[{read_file('instance').decode()}]" if has_file("instance") else "[]")
        case ["delete", _]:
            assert "quiet" in flags
            exit_on_fault("delete-unavailable", "ERROR: The service is currently unavailable.")
            os.remove(os.path.join(CLOUD_DIRECTORY, "instance"))
        case ["create", name]:
            create_instance(kind, name, flags)
        case _:
            sys.exit(f"ERROR: Invalid choice: {action}")


def create_instance(kind, name, flags):
    if unknown_flags := set(flags) - set(CREATE_FLAGS[kind].split()):
        sys.exit(f"ERROR: unrecognized arguments: {unknown_flags}")
    if has_file("instance"):
        sys.exit(CREATE_ERRORS["name-conflict"])
    for fault in ("quota", "tpu-capacity", "gpu-capacity"):
        exit_on_fault(fault, CREATE_ERRORS[fault])
    label, _, launch_id = flags["labels"].partition("=")
    labels = {label: "another-launch" if "name-conflict" in FAULTS else launch_id}
    if kind == "tpu":
        instance = {"name": f"projects/p/locations/z/nodes/{name}", "state": "READY", "labels": labels}
    else:
        instance = {"name": name, "status": "RUNNING", "labels": labels}
    write_file("instance", json.dumps(instance))
    for fault in ("name-conflict", "partial-create"):
        exit_on_fault(fault, CREATE_ERRORS[fault])
    write_file("startup.sh", read_file(flags["metadata-from-file"].removeprefix("startup-script=")))
    launch_directory = read_file("launch-directory").decode()
    if "startup-failure" in FAULTS:
        write_file(f"{launch_directory}/host-0.log", "the last log line")
        write_file(f"{launch_directory}/host-0.state", "ended 1\n")
    elif "no-state-report" not in FAULTS:
        write_file(f"{launch_directory}/host-0.state", "installing\n")


def run_curl(arguments):
    method, output_path = get_option(arguments, "--request") or "GET", get_option(arguments, "--output")
    status, body = handle_request(method, arguments[-1], get_option(arguments, "--data-binary"), arguments)
    if "--write-out" in arguments:
        print(status, end="")
    if status >= 400:
        print(f"curl: (22) The requested URL returned error: {status}", file=sys.stderr)
        sys.exit(22)
    if output_path is None:
        sys.stdout.buffer.write(body)
    elif output_path != "/dev/null":
        write_file(os.path.abspath(output_path), body)


def handle_request(method, url, data, arguments):
    _, _, server, path = url.split("/", 3)
    if server == "metadata.google.internal":
        host_count = int(os.environ.get("FAKE_HOST_COUNT", 1))
        metadata = {
            "token": '{"access_token":"secret","expires_in":3599,"token_type":"Bearer"}',
            "agent-worker-number": os.environ.get("FAKE_HOST_INDEX", "0"),
            "worker-network-endpoints": ",".join(f"w:{index}:10.0.0.{index}" for index in range(host_count)),
        }
        assert "Metadata-Flavor: Google" in arguments
        return 200, metadata[path.rpartition("/")[2]].encode()
    if "@-" not in arguments or sys.stdin.read().strip() != "Authorization: Bearer secret":
        return 401, b""
    if server == "storage.googleapis.com":
        assert " " not in path
        prefix, *escapes = path.split("%")
        path = prefix + "".join(chr(int(escape[:2], 16)) + escape[2:] for escape in escapes)
        if "no-bucket-access" in FAULTS:
            return 403, b""
        if method == "PUT":
            write_file(path, read_file(data.removeprefix("@")))
        return (200, read_file(path)) if has_file(path) else (404, b"")
    assert method == "DELETE"
    if "api-unavailable" in FAULTS:
        return 503, b""
    if "no-delete-permission" in FAULTS:
        return 403, b""
    instance_name = path.rpartition("/")[2]
    if not has_file("instance") or not json.loads(read_file("instance"))["name"].endswith(instance_name):
        return 404, b""
    record_call("deleted", url)
    return 200, b"{}"


def install_fake(path):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.symlink(os.path.realpath(sys.argv[0]), path)


def run_python3(arguments):
    if target_directory := get_option(arguments, "--target"):
        install_fake(f"{target_directory}/bin/uv")
    elif not has_file("has-pip"):
        exit_on_fault("no-pip", "No module named pip")


def run_apt_get(arguments):
    if not has_file("apt-unlocked"):
        write_file("apt-unlocked", "")
        sys.exit("E: Could not get lock")
    if "python3-pip" in arguments:
        write_file("has-pip", "")


def run_uv(arguments):
    if arguments[0] == "venv":
        install_fake(f"{arguments[-1]}/bin/python")
    elif arguments[0] == "export":
        project_directory = os.path.abspath(get_option(arguments, "--project"))
        assert has_file(f"{project_directory}/pyproject.toml")
        write_file(
            os.path.abspath(get_option(arguments, "--output-file")), read_file(f"{project_directory}/uv.lock")
        )
    else:
        if constraints_path := get_option(arguments, "--constraint"):
            write_file("constraints", read_file(os.path.abspath(constraints_path)))
        exit_on_fault("install", "No solution found when resolving dependencies")


def run_study(arguments):
    """Exit with the status $FAKE_STUDY. If that is `wait`, run until SIGTERM or the file `release` exists."""
    import signal

    received_signals = []
    signal.signal(signal.SIGTERM, lambda *_: received_signals.append(1))
    files = sorted(
        os.path.join(directory, name)[2:] for directory, _, names in os.walk(".") for name in names
    )
    print("step 1", file=sys.stderr, flush=True)
    record_call(
        "study", {"arguments": arguments, "files": files, "JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS")}
    )
    behavior = os.environ.get("FAKE_STUDY", "0")
    if behavior != "wait":
        sys.exit(int(behavior))
    while not received_signals and not has_file("release"):
        time.sleep(0.02)
    if received_signals:
        time.sleep(0.3)
        print(f"saved after {len(received_signals)} signal", file=sys.stderr)
        sys.exit(75)


def run_systemd_run(arguments):
    """Skip systemd-run's flags, and execute the command in this process."""
    write_file("service.pid", str(os.getpid()))
    start_index = next(index for index, argument in enumerate(arguments) if not argument.startswith("--"))
    os.execvp(arguments[start_index], arguments[start_index:])


def main():
    program, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
    record_call(program, *arguments)
    handlers = {
        "gcloud": run_gcloud,
        "curl": run_curl,
        "python3": run_python3,
        "apt-get": run_apt_get,
        "uv": run_uv,
        "python": run_study,
        "systemd-run": run_systemd_run,
        "nvidia-smi": lambda _: exit_on_fault("no-driver", "NVIDIA-SMI has failed"),
    }
    if program in handlers:
        handlers[program](arguments)


if __name__ == "__main__":
    main()
