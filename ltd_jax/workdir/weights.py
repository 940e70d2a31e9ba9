"""`weights.npz`: a finished run's best parameters by name, in a file that any NumPy version can open."""

import io
import zipfile
import zlib

import numpy as np
from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import layout, records


def write_weights(run_directory: epath.Path, arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays`, the result of `FlatModel.decode_params`."""
    buffer = io.BytesIO()
    # np.savez takes the names as keyword arguments, which collide with its own and differ by version.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    files.write_bytes(run_directory / layout.WEIGHTS_FILE, buffer.getvalue())


def read_weights(run_directory: epath.Path) -> dict[str, np.ndarray]:
    """Read a run's arrays by name. Raises UserError if the file is missing or corrupt."""
    path = run_directory / layout.WEIGHTS_FILE
    if not path.exists():
        raise UserError(f"{path} is missing. {records.REBUILD_HINT}")
    buffer = io.BytesIO(path.read_bytes())
    try:
        arrays = dict(np.lib.npyio.NpzFile(buffer, allow_pickle=False))
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError, RuntimeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it. {records.REBUILD_HINT}") from None
    # Before NumPy 2.2, np.savez stored the argument allow_pickle=False as an array.
    if "allow_pickle" in arrays and arrays["allow_pickle"].dtype == bool:
        del arrays["allow_pickle"]
    return arrays
