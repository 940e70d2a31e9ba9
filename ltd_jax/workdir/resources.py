"""The schema of a run's `resources.json`: measurements that, unlike its results, vary between executions."""

from typing import Annotated

import pydantic
from etils import epath
from pydantic import Field

from ltd_jax.runtime import files
from ltd_jax.workdir import layout


class Resources(pydantic.BaseModel):
    """Each field's alias is its stored key. None means unknown."""

    model_config = pydantic.ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    # This run's training tokens per second in the command that trained it last, without compilation.
    tokens_per_second: Annotated[float | None, Field(alias="tokens_per_second")] = None
    group_size: Annotated[int | None, Field(alias="group_size")] = None  # Of the runs that trained with it.
    # The numbers that generation keeps for one sequence: a fixed part, and a part for each token so far.
    state_size: Annotated[int | None, Field(alias="state_size")] = None
    state_size_per_token: Annotated[int | None, Field(alias="state_size_per_token")] = None


def write_resources(run_directory: epath.Path, resources: Resources) -> None:
    files.write_json(run_directory / layout.RESOURCES_FILE, resources.model_dump())


def read_resources(run_directory: epath.Path) -> Resources:
    """Every field is None if the run has no such file. Raises UserError if it is malformed."""
    path = run_directory / layout.RESOURCES_FILE
    with layout.wrap_schema_errors(path):
        return Resources.model_validate(files.read_json(path)) if path.exists() else Resources()
