"""What the server prints once its models are loaded."""

import shlex
from urllib.parse import quote as percent_encode

from modelpool.runtime.core.errors import quote
from modelpool.runtime.core.specs import TensorSpec
from modelpool.service.formats.terminal import printable
from modelpool.service.transports.http.gateway import Gateway

_MOST_MODELS_SHOWN = 20


def banner(gateway: Gateway, url: str, admin_key: str | None) -> str:
    """A browser keeps a link's fragment to itself, so the console gets the key and no server or proxy does."""
    link = f"{url}/#key={admin_key}" if admin_key else url
    lines = [f"modelpool is serving at {link} (open it for the console, or /docs for the API)", ""]
    models = sorted(gateway.service.repository.models.items())
    for name, model in models[:_MOST_MODELS_SHOWN]:
        status = model.status()[0]
        which = f"model {quote(name)}" if status.version is None else f"{name}, version {status.version}"
        lines.append(f"  {which}: {status.error or ('installing' if status.progress else status.state)}")
        if model.default:
            lines += map(_input_line, model.default.info.default.required_inputs)
    if len(models) > _MOST_MODELS_SHOWN:
        lines.append(f"  and {len(models) - _MOST_MODELS_SHOWN} more: see {url}/models")
    if ready := next((name for name, model in models if model.default), None):
        example = shlex.quote(f"{url}/models/{percent_encode(ready)}/example")
        curl = 'curl -s -H "Authorization: Bearer $MODELPOOL_API_KEY"' if gateway.keys.required else "curl -s"
        lines += ["", "Try it:", f"  {curl} {example} | {curl} {shlex.quote(url + '/predict')} -d @-"]
    else:
        lines.append("  No model has loaded yet.")
    return "\n".join([*map(printable, lines), ""])


def _input_line(spec: TensorSpec) -> str:
    return f"    input {quote(spec.name)}: {spec.dtype} {'of any shape' if spec.shape is None else list(spec.shape)}"
