"""The policy that ``collect`` and ``eval`` play: a run's, a model's, or a served one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.cli.options import load_model
from torchrl_actprm.endpoint.urls import check_url

if TYPE_CHECKING:
    from torchrl_actprm.modules import Agent, EndpointPolicy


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


def make_policy(
    source: str, served: Given, loading: Given, *, cache: bool = False, **acting: Any
) -> "Agent | EndpointPolicy":
    """The served model if there is one, and otherwise the local ``source``, ``acting`` so."""
    from torchrl_actprm.modules import Agent, EndpointPolicy

    if not served:
        return Agent(load_model(source, loading), **acting)
    flags = EndpointFlags(**served)
    return EndpointPolicy(
        served["endpoint"],
        served["endpoint_model"],
        temperature=acting["temperature"],
        max_tokens=flags.endpoint_tokens,
        requests=flags.endpoint_requests,
        seed=acting["seed"],
        cache=cache,
    )
