"""What a find takes and gives."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field

from hipfind.engine.errors import ErrorDetails
from hipfind.kernels.invoker import InvokerPlan
from hipfind.perfdb.documented import DocumentedModel
from hipfind.solvers.find import Baseline, Effort, FindOptions
from hipfind.solvers.find.trial import Trial

Mode = Literal["fast", "hybrid", "dynamic_hybrid", "normal"]
Source = Literal["measured", "stored", "predicted", "default"]
ProblemSpelling = Annotated[
    str | dict[str, Any],
    Field(
        description="An MIOpenDriver line, a network config or a JSON object.",
        examples=["conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"],
    ),
]
_MAX_INTEGER = 2**53
_UNSENT = {"trials": {"__all__": {"invoker", "codes"}}}


class RequestModel(DocumentedModel):
    """The base of request bodies. A misspelt field is refused: ignoring `workspace_limit` would break a promise."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class AnswerModel(DocumentedModel):
    pass


class FindTerms(RequestModel):
    """All that a find takes besides the problem."""

    device: Annotated[str, Field(max_length=200)] | None = None
    """A name such as gfx942:304, or an id from /v1/devices. By default, the service's own."""
    mode: Mode = "hybrid"
    effort: Effort = "find"
    workspace_limit_bytes: Annotated[int, Field(strict=True, ge=0, le=2**64)] | None = None
    deterministic: Annotated[bool, Field(strict=True)] = False
    expected_calls: Annotated[int, Field(strict=True, ge=1, le=_MAX_INTEGER)] | None = None
    """Ranks by compile time plus this many runs, instead of by run time."""
    library: Literal["hipfind", "miopen"] = "hipfind"
    budget_s: Annotated[float, Field(strict=True, gt=0, le=_MAX_INTEGER)] | None = None
    """Starts no new trial after this long, once there is a winner."""
    queue_miss: Annotated[bool, Field(strict=True)] = True
    """Whether a miss in fast mode is measured in the background, so that a later answer is stored."""
    trials: Annotated[bool, Field(strict=True)] = False
    """Adds every current trial to the answer, failed ones included."""
    baseline: Annotated[bool, Field(strict=True)] = False
    """Also verifies and times PyTorch's own way of computing the problem."""
    constant_weights: Annotated[bool, Field(strict=True)] = False
    """Ranks without the launches that depend only on the weights, for a caller who runs those once."""
    alignment_bytes: Literal[1, 2, 4, 8, 16] | None = None
    """Only kernels that take tensors whose addresses are multiples of this. By default they may need 16."""
    solvers: (
        Annotated[tuple[Annotated[str, Field(max_length=200)], ...], Field(min_length=1, max_length=100)] | None
    ) = None
    """Only the solvers with these ids."""

    def terms(self) -> FindTerms:
        """Without the problems of a request."""
        return FindTerms.model_construct(**{name: getattr(self, name) for name in FindTerms.model_fields})

    def without_workspace_limit(self) -> Self:
        return self.model_copy(update={"workspace_limit_bytes": None})

    def ranking(self) -> FindOptions:
        """The options that decide which trials may answer, and in which order."""
        return FindOptions(
            workspace_limit_bytes=self.workspace_limit_bytes,
            deterministic=self.deterministic,
            expected_calls=self.expected_calls,
            constant_weights=self.constant_weights,
            alignment_bytes=self.alignment_bytes,
            solvers=frozenset(self.solvers) if self.solvers else None,
        )

    def measuring(self) -> FindOptions:
        return replace(
            self.ranking(),
            effort=self.effort,
            dynamic_only=self.mode == "dynamic_hybrid",
            remeasure=self.mode == "normal",
            budget_s=self.budget_s,
            baseline=self.baseline,
        )


class FindRequest(FindTerms):
    problem: ProblemSpelling


class BatchRequest(FindTerms):
    problems: list[ProblemSpelling]


class CandidateEntry(AnswerModel):
    """A solver with its best config. A field that does not apply is left out."""

    solver: str
    config: dict[str, int] | str | None = None
    """For one of MIOpen's solvers, its tuned parameters as text."""
    time_us: float | None = None
    prepared_time_us: float | None = None
    """Its time once the launches that depend only on the weights have been run, if it has such launches."""
    spread_us: float | None = None
    workspace_bytes: int | None = None
    max_error: float | None = None
    deterministic: bool | None = None
    compile_s: float | None = None
    invoker: InvokerPlan | None = None
    algorithm: str | None = None
    """This and the rest are for MIOpen's solvers only."""
    miopen_version: str | None = None
    origin: str | None = None
    """The imported file that gave the time."""
    config_origin: str | None = None


class Rejected(AnswerModel):
    solver: str
    reason: str


class BaselineEntry(AnswerModel):
    """PyTorch's own way of computing the problem. It has either a time or the reason that there is none."""

    name: str
    version: str
    library: str
    """The vendor's library behind PyTorch, with its version. Empty on the cpu."""
    settings: str = ""
    """What else decided the library's choice of kernel: `deterministic`, and variables such as MIOPEN_FIND_MODE."""
    time_us: float | None = None
    bare_time_us: float | None = None
    """For a fused problem, PyTorch's time without the element-wise steps."""
    spread_us: float | None = None
    max_error: float | None = None
    reason: str | None = None

    @classmethod
    def of(cls, baseline: Baseline | None) -> Self:
        return cls.model_validate(asdict(baseline or Baseline(reason="it has not been measured")))


class Answer(AnswerModel):
    source: Source
    """Only `measured` and `stored` answers were verified on this very problem, and only they carry times."""
    network_config: str
    device: str
    library: Literal["hipfind", "miopen"] = "hipfind"
    note: str | None = None
    """What else the caller should know, such as that a prediction was borrowed from another device."""
    winner: CandidateEntry
    candidates: list[CandidateEntry]
    """One for each solver, winner first."""
    rejected: list[Rejected]
    baseline: BaselineEntry | None = None
    trials: list[Trial] | None = None

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_none=True, exclude=_UNSENT).encode()


class BatchAnswer(AnswerModel):
    results: list[Answer | ErrorDetails]
    """In the order of the problems. One that fails does not stop the others."""
