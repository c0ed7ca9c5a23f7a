"""The policy that ``collect`` and ``eval`` play: a run's, a model's, or a served one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.endpoint.urls import check_url

if TYPE_CHECKING:
    from torchrl_actprm.modules import EndpointPolicy


@dataclass(frozen=True)
class EndpointFlags:
    endpoint: Annotated[str | None, "Play the model at this OpenAI-compatible URL."] = None
    endpoint_model: Annotated[str | None, "Its name there."] = None
    endpoint_requests: Annotated[int, "Requests in flight at once."] = 8
    endpoint_tokens: Annotated[int | None, "Its longest reply. By default, the server's."] = None


def check_endpoint(served: Given, of_local_models: Given) -> None:
    """``of_local_models`` has the flags that a server would ignore, with ``None`` if not given."""
    if not served:
        return
    if not {"endpoint", "endpoint_model"} <= served.keys():
        raise ActPRMError("a served model needs both --endpoint URL and --endpoint-model NAME")
    check_url(served["endpoint"])
    if given := [name for name, value in of_local_models.items() if value is not None]:
        raise ActPRMError(
            f"--{given[0].replace('_', '-')} is for a local model, not for --endpoint"
        )


def served_policy(served: Given, *, temperature: float, seed: int, cache: bool) -> "EndpointPolicy":
    from torchrl_actprm.modules import EndpointPolicy

    flags = EndpointFlags(**served)
    return EndpointPolicy(
        served["endpoint"],
        served["endpoint_model"],
        temperature=temperature,
        max_tokens=flags.endpoint_tokens,
        requests=flags.endpoint_requests,
        seed=seed,
        cache=cache,
    )
