"""Taking the keys out of a call: a gateway's, an MCP server's, and those inside a URL."""

import re
from hashlib import sha256
from typing import Any

HIDDEN = "(not recorded)"
_SECRET = re.compile(
    r"(.*[-_]|(?-i:.*[a-z](?=[A-Z])))?"  # the start of a name_like_this, or of a nameLikeThis
    r"(authorization|headers|(api|access|secret|private)[-_]?key|token"
    r"|secrets?|password|credentials)",
    re.IGNORECASE,
)
# The user chooses the names inside these, so a "headers" there is only a part of the prompt.
_USERS_OWN = {
    *("input_schema", "output_schema", "parameters", "schema"),
    *("arguments", "input_examples", "variables"),
}
# Where URLs are, as `name` or `parent.name`. One that a search found is prompt text, and stays.
_SERVERS = {".url", "tools.url", "mcp_servers.url", "server_url", "base_url", "api_base"}
_LINKS = {"source.url", "image_url", "image_url.url", "video_url.url", "file_url"}
_URL = re.compile(r"(?P<scheme>\w+://)?([^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
# The parts of a provider's path that `explain` reads: the model, and which API it is.
_READABLE_PATH = re.compile(
    r"/(?:models?|deployments)/[^/]+"
    r"|/(?:v1|messages|chat/completions|responses|invoke|invoke-with-response-stream)(?=/|$)"
)


def without_keys(value: Any, parent: str = "") -> Any:
    """A copy of a request's or a response's JSON. `parent` is the field that holds `value`."""
    if isinstance(value, list):
        return [without_keys(item, parent) for item in value]
    if not isinstance(value, dict):
        return value
    is_tool_call = str(value.get("type")).endswith("tool_use")
    return {
        name: item if is_tool_call and name == "input" else _field(parent, name, item)
        for name, item in value.items()
    }


def endpoint_without_keys(url: str) -> str:
    """The URL that a call went to. A gateway may take its key anywhere in that, even the path."""
    origin, rest = _split(url)
    path = re.split("[?#]", rest)[0]
    return origin + "".join(_READABLE_PATH.findall(path))


def _field(parent: str, name: str, value: Any) -> Any:
    if name in _USERS_OWN:
        return value
    if _SECRET.fullmatch(name) and isinstance(value, str | list | dict):
        return HIDDEN
    names = {name, f"{parent}.{name}"}
    if isinstance(value, str) and names & _SERVERS:
        return _split(value)[0]
    if isinstance(value, str) and names & _LINKS and re.match(r"\w+://", value):
        # A link may be signed. Its hash still tells `explain` one picture or file from another.
        origin, rest = _split(value)
        return f"{origin}/{sha256(ascii(rest).encode()).hexdigest()[:16]}"
    return without_keys(value, name)


def _split(url: str) -> tuple[str, str]:
    """Its scheme and host, and all that follows them. Unlike `urlsplit`, it takes any text."""
    parts = _URL.fullmatch(url)
    assert parts is not None
    return (parts["scheme"] or "") + parts["host"], parts["rest"]
