"""A log as requests, in order of time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from minitransformer.providers.formats import CHAT, MESSAGES, Format, format_of
from minitransformer.providers.models import MINUTES_5, MODELS, UnknownModel, makers_name
from minitransformer.providers.prompt import Prompt
from minitransformer.providers.raw import Json
from minitransformer.providers.reported import Response
from minitransformer.providers.usage import Usage, total
from minitransformer.providers.validation import validated
from minitransformer.traffic.explain.bills import Bill, bill_of
from minitransformer.traffic.explain.envelopes import Envelope, opened
from minitransformer.traffic.records import numbered_records


@dataclass(frozen=True)
class Call:
    """Any request that was billed."""

    line: int  # or its place in a JSON array
    envelope: Envelope
    bill: Bill
    reported: Usage | None
    time: float  # guessed from its neighbours, if the envelope has none
    why_undiagnosed: str


@dataclass(frozen=True)
class Request(Call):
    """One whose prompt and rules are known, so that it can be replayed."""

    format: Format
    prompt: Prompt

    @property
    def body(self) -> Json:
        return self.envelope.body


@dataclass(frozen=True)
class Log:
    requests: list[Call]
    broken: list[tuple[int, str]] = field(default_factory=list)  # line, and what is wrong
    repeats: int = 0  # lines that only told more of a request already seen
    failed: int = 0  # requests that were not billed
    unit: str = "line"

    @property
    def untimed(self) -> int:
        return sum(request.envelope.time is None for request in self.requests)


def parse_log(text: str, aliases: Mapping[str, str] | None = None) -> Log:
    """`aliases` maps names of the user's own, such as an Azure deployment's, to models."""
    unit, records = numbered_records(text)
    calls: list[Call] = []
    broken, failed, place_of_id = [], 0, dict[str | int, int]()
    for number, read in records:
        try:
            envelope = opened(read())
            call = envelope and _call(number, envelope, aliases or {})
        except (ValueError, RecursionError) as error:
            broken.append((number, str(error)))
            continue
        if not call:
            failed += 1
            continue
        # Some tools log a streamed response several times, as its output grows.
        response_id = call.envelope.response.get("id") or number
        at = place_of_id.get(response_id)
        if at is None or calls[at].envelope.body != call.envelope.body:
            place_of_id[response_id] = len(calls)
            calls.append(call)
        elif call.reported and call.reported.output >= (calls[at].reported or Usage()).output:
            calls[at] = replace(call, line=calls[at].line, time=calls[at].time)
    if not calls:
        why = f"; {unit} {broken[0][0]}: {broken[0][1]}" if broken else ""
        raise ValueError(f"the log has no usable requests{why}")
    repeats = len(records) - len(broken) - failed - len(calls)
    return Log(_in_order(calls), broken, repeats, failed, unit)


def _call(line: int, envelope: Envelope, aliases: Mapping[str, str]) -> Call:
    response = validated(Response, envelope.response, "response")
    name = str(envelope.body.get("model") or response.model)
    name = aliases.get(name) or aliases.get(name.rpartition("/")[2], name)
    if makers_name(name)[0] not in MODELS and response.model in MODELS:
        name = response.model or name  # the request had a deployment's or a router's name
    model, cloud = makers_name(name)
    counts, prompt, why = response.usage, None, ""
    try:
        wire_format, prompt = _parsed(line, envelope, model)
    except ValueError as error:
        if counts is None:
            raise
        why = str(error).partition(". ")[0]  # the provider did take it, so it still counts
    lifetime = MINUTES_5
    if prompt:
        asked = {prompt.automatic, *(block.marker for block in prompt.blocks)}
        lifetime = min(filter(None, asked), default=prompt.rules.lifetimes[0])
    runs = [run.usage(lifetime) for run in counts.iterations or [counts]] if counts else []
    if len(runs) > 1 or response.web_searches:
        why = why or "the provider ran the model several times, on more than the request shows"
    bill, time = bill_of(envelope, name, response, runs), envelope.time or 0.0
    envelope = envelope._replace(owner=f"{envelope.owner} {cloud}")
    known = line, envelope, bill, total(runs) if runs else None, time, why
    return Request(*known, wire_format, prompt) if prompt else Call(*known)


def _parsed(line: int, envelope: Envelope, model: str) -> tuple[Format, Prompt]:
    if model not in MODELS:
        raise UnknownModel(model)
    is_claude, usage = MODELS[model].provider == "anthropic", envelope.response.get("usage") or {}
    wire_format = format_of(envelope.body, envelope.url, usage) or (MESSAGES if is_claude else CHAT)
    if wire_format is MESSAGES and not is_claude:
        raise ValueError(f"it is in Anthropic's format, and how that reached {model} is not known")
    return wire_format, prompt_in(envelope, wire_format, model, line)


def prompt_in(envelope: Envelope, wire_format: Format, model: str, line: int) -> Prompt:
    prompt = wire_format.parse(envelope.body | {"model": model}, MODELS[model])
    blocks = list(prompt.blocks)
    for number, block in enumerate(blocks):
        is_cut = envelope.cuts_data and ("base64" in block.text[:300] or "_truncated" in block.text)
        if is_cut or block.kind == "hidden":  # what we cannot see may differ, so it matches nothing
            blocks[number] = block._replace(kind="hidden", text=str(line))
    return replace(prompt, blocks=blocks)


def _in_order(calls: list[Call]) -> list[Call]:
    """One that has no time is taken to follow the line before it, after the usual gap."""
    times = sorted(call.time for call in calls if call.envelope.time is not None)
    gap = median([later - earlier for earlier, later in pairwise(times)] or [0])
    latest = times[0] - 2 * gap if times else 0.0
    for number, call in enumerate(calls):
        if call.envelope.time is None:
            calls[number] = replace(call, time=latest + gap)
        latest = calls[number].time
    return sorted(calls, key=lambda call: call.time)
