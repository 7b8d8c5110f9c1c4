"""What a stress test is asked to try."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

ANY_LABEL = -1


class Plan(BaseModel):
    """The options of ``stress``. Each combination of ``target``, ``bias`` and ``seed`` is one trial."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    schedule: Literal["stale-lr", "stale-params", "reorder", "live"]
    target: tuple[Annotated[int, Field(ge=ANY_LABEL)], ...] = Field((0,), min_length=1)
    bias: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field((0.5,), min_length=1)
    seed: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)
    attack_batches: int = Field(1, ge=1)
    step_size: int = Field(30, ge=1)
    num_stages: int = Field(3, ge=1)
    horizon: int = Field(32, ge=1)
    recover: int = Field(0, ge=0)
    early_stop: bool = False

    @field_validator("target", "bias", "seed", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> tuple[object, ...]:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        return tuple(dict.fromkeys(given)) if several else (given,)  # type: ignore[call-overload]
