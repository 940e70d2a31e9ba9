#!/bin/bash
# The startup script of every host: install ltd-jax, run the study, upload the log, delete the instance.
# It calls Google Cloud with curl, because Ubuntu's gcloud is a snap, which is missing early in the first boot
# and cannot start during a shutdown.

# launcher.py replaces the SETTINGS comment with variable assignments.
# shellcheck disable=SC2154
set -euo pipefail
# SETTINGS

install_directory=${LTD_JAX_HOME:-$default_install_directory}
readonly PYTHON_VERSION=3.14 EXIT_STOPPED=75
readonly INSTALL_TIMEOUT_SECONDS=1800 FAILURE_TIMEOUT_SECONDS=90
readonly LOG_UPLOAD_INTERVAL_SECONDS=60 POLL_INTERVAL_SECONDS=5
host_index=0 host_count=1 child_pid='' log_uploader_pid='' is_shutting_down=false

log_status() { echo "$(date -u +%FT%TZ) launch: $*"; }

exit_with_error() {
  log_status "$*"
  exit 1
}

# Usage: retry_command MAX_ATTEMPTS DELAY_SECONDS COMMAND...
retry_command() {
  local remaining_attempts=$1 delay_seconds=$2
  shift 2
  until "$@"; do
    ((--remaining_attempts > 0)) || return 1
    sleep "$delay_seconds"
  done
}

send_request() { curl --silent --show-error --fail --connect-timeout 5 --max-time 120 --retry 3 "$@"; }

get_metadata() {
  send_request --header 'Metadata-Flavor: Google' "http://metadata.google.internal/computeMetadata/v1/instance/$1"
}

# The token is piped, so that it does not appear in the process list.
send_authorized_request() {
  get_metadata service-accounts/default/token |
    sed -E 's/.*"access_token" *: *"([^"]+)".*/Authorization: Bearer \1/' |
    send_request --header @- "$@"
}

upload_file() {
  send_authorized_request --request PUT --header 'Content-Type: text/plain' --header 'Cache-Control: no-store' \
    --data-binary "@$install_directory/$1" --output /dev/null "$launch_url/host-$host_index.$1"
}

report_state() {
  echo "$1" >"$install_directory/state"
  upload_file state
}

upload_log_periodically() {
  local sleep_pid=''
  trap 'kill $sleep_pid 2>/dev/null; exit' TERM
  while true; do
    sleep "$LOG_UPLOAD_INTERVAL_SECONDS" &
    sleep_pid=$!
    wait "$sleep_pid"
    sleep_pid=''
    upload_file log || true
  done
}

# Usage: wait_for_hosts PATTERN TIMEOUT_SECONDS. Waits until the state of every other host matches PATTERN.
wait_for_hosts() {
  local pattern=$1 remaining_polls=$(($2 / POLL_INTERVAL_SECONDS + 1)) index
  for ((index = 0; index < host_count; index++)); do
    until ((index == host_index)) ||
      [[ $(send_authorized_request "$launch_url/host-$index.state" 2>/dev/null) =~ $pattern ]]; do
      ((--remaining_polls > 0)) || return 1
      sleep "$POLL_INTERVAL_SECONDS"
    done
  done
}

# Bash runs a trap only between commands or inside `wait`, so long commands run in the background.
run_interruptible_command() {
  local exit_status=0
  if $is_shutting_down; then exit "$EXIT_STOPPED"; fi
  "$@" &
  child_pid=$!
  while kill -0 "$child_pid" 2>/dev/null; do wait "$child_pid" || true; done
  wait "$child_pid" || exit_status=$?
  child_pid=''
  return "$exit_status"
}

handle_shutdown() {
  is_shutting_down=true
  [[ $child_pid ]] || exit "$EXIT_STOPPED"
  kill -TERM "$child_pid" 2>/dev/null || true
  log_status "The instance is shutting down."
}

# Deleting a nonexistent instance returns 404 with the delete permission, and 403 without it.
check_delete_permission() {
  local http_status
  http_status=$(send_authorized_request --request DELETE --output /dev/null --write-out '%{http_code}' \
    "$collection_url/$unused_instance_name" 2>/dev/null) || true
  [[ $http_status == [24]?? ]] ||
    exit_with_error "Cannot check the permission to delete this instance: HTTP status ${http_status:-none}."
  [[ $http_status != 40[13] ]] ||
    exit_with_error "This instance has no permission to delete itself. Grant its service account" \
      "roles/tpu.admin (TPU) or roles/compute.instanceAdmin.v1 (GPU), or launch with --keep."
}

install_package() {
  rm -rf bundle tools venv
  mkdir -p bundle/files
  send_authorized_request --output bundle.tar.gz "$launch_url/bundle.tar.gz"
  sha256sum --check --quiet <<<"$bundle_sha256  bundle.tar.gz"
  tar --extract --no-same-owner --file bundle.tar.gz --directory bundle

  # The image's automatic updates hold apt's lock for some minutes after the first boot.
  if ! python3 -m pip --version || ! git --version; then
    export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    retry_command 20 15 apt-get update --quiet
    retry_command 20 15 apt-get install --quiet --yes --no-install-recommends python3-pip git
  fi
  # The image's Python is too old for the project, so uv downloads one.
  retry_command 3 10 python3 -m pip install --quiet --target tools uv
  retry_command 3 10 tools/bin/uv venv --clear --python "$PYTHON_VERSION" venv
  [[ $package_source == *://* ]] || package_source=$install_directory/bundle/$package_source
  local requirement="ltd-jax[$extras] @ $package_source" constraint_flags=()
  # Constraints with hashes, and not `uv sync`, because the package may be a wheel or a Git URL.
  if [[ -e bundle/lock/uv.lock ]]; then
    tools/bin/uv export --quiet --project bundle/lock --python "$install_directory/venv" --frozen --all-extras \
      --no-emit-project --output-file constraints.txt
    constraint_flags=(--constraint constraints.txt)
  fi
  retry_command 3 10 tools/bin/uv pip install --python venv "${constraint_flags[@]}" "$requirement"
  # Unconstrained, so that --package may override a version. uv keeps every version that is still compatible.
  ((${#extra_packages[@]} == 0)) ||
    retry_command 3 10 tools/bin/uv pip install --python venv "$requirement" "${extra_packages[@]}"
  touch installed
}

delete_instance() {
  retry_command 10 30 send_authorized_request --request DELETE --output /dev/null \
    "$collection_url/$instance_name" && return
  log_status "Cannot delete this instance. Powering off, but a TPU is billed until you delete it."
  upload_file log
  systemctl poweroff
}

# The results are already in the bucket, so only the log remains to be uploaded.
handle_exit() {
  local exit_status=$? timeout_seconds=$FAILURE_TIMEOUT_SECONDS
  set +e
  trap 'is_shutting_down=true' TERM
  # A periodic upload in progress must not overwrite the final one.
  [[ $log_uploader_pid ]] && kill "$log_uploader_pid" && wait "$log_uploader_pid"
  case $exit_status in
    0) log_status "The study has finished." ;;
    "$EXIT_STOPPED") log_status "The study stopped early. Repeat the launch command to resume." ;;
    *) log_status "Failed with status $exit_status." ;;
  esac
  upload_file log
  report_state "ended $exit_status"
  trap exit TERM
  # After a shutdown, Google Cloud either deletes the instance or reboots it into this script.
  if $keep_instance || $is_shutting_down; then return; fi
  # Deleting a pod deletes every host, and another host may still be writing results.
  if ((exit_status == 0 || exit_status == EXIT_STOPPED)); then
    timeout_seconds=$((timeout_seconds + $(get_remaining_seconds)))
  fi
  wait_for_hosts '^ended' "$timeout_seconds"
  delete_instance
}

# At least 1, because `timeout 0` means no limit.
get_remaining_seconds() { echo $((max_seconds > SECONDS ? max_seconds - SECONDS : 1)); }

run_service() {
  trap handle_exit EXIT
  trap handle_shutdown TERM
  exec >>"$install_directory/log" 2>&1
  cd "$install_directory"
  if [[ $jax_platform == tpu ]]; then
    local worker_number endpoints
    worker_number=$(get_metadata attributes/agent-worker-number)
    endpoints=$(get_metadata attributes/worker-network-endpoints)
    host_index=$worker_number host_count=$(awk -F, '{ print NF }' <<<"$endpoints")
  fi
  $keep_instance || check_delete_permission
  log_status "Host $host_index of $host_count is installing."
  upload_file log
  report_state installing
  upload_log_periodically &
  log_uploader_pid=$!

  [[ -e installed ]] ||
    run_interruptible_command timeout --kill-after=10 "$INSTALL_TIMEOUT_SECONDS" bash "$0" install ||
    exit_with_error "The installation did not complete."
  # Without a driver, JAX would train on the CPU while the GPU is billed.
  [[ $jax_platform != cuda ]] || retry_command 30 10 nvidia-smi ||
    exit_with_error "The image has no working NVIDIA driver."
  report_state running
  if ((host_count > 1)); then
    study_arguments+=(--distributed)
    # jax.distributed.initialize times out after five minutes.
    wait_for_hosts '^(running|ended)' "$INSTALL_TIMEOUT_SECONDS" ||
      exit_with_error "Timed out waiting for another host to install."
  fi

  cd bundle/files
  # --foreground signals the study once; without it, timeout also signals the process group.
  run_interruptible_command timeout --foreground --preserve-status --kill-after=60 "$(get_remaining_seconds)" \
    env JAX_PLATFORMS="$jax_platform,cpu" PYTHONUNBUFFERED=1 \
    "$install_directory/venv/bin/python" -m ltd_jax.main "${study_arguments[@]}"
}

# As a systemd service, the study receives SIGTERM at shutdown, and the network stays up until it has saved.
# OOMPolicy: by default, systemd stops the service after an OOM kill, which is indistinguishable from a shutdown.
# LimitMEMLOCK: accelerator runtimes pin more memory than the default limit allows.
start_service() {
  mkdir -p "$install_directory"
  cp "$0" "$install_directory/startup.sh"
  systemd-run --unit=ltd-jax --property=User=root \
    --property=Wants=network-online.target --property=After=network-online.target \
    --property=KillMode=mixed --property=TimeoutStopSec=60 --property=Restart=on-abnormal \
    --property=OOMPolicy=continue --property=LimitMEMLOCK=infinity --property=LimitNOFILE=65536 \
    /bin/bash "$install_directory/startup.sh" service
}

case ${1:-boot} in
  boot) start_service ;;
  service) run_service ;;
  install) install_package ;;
esac
