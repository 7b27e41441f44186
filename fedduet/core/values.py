"""The base of every settings object."""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    """Frozen and validated, defaults included. An unknown field is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False, defer_build=True
    )
