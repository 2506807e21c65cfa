"""A log as requests, in order of time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any

from minitransformer.providers.formats import CHAT, MESSAGES, Format, format_of
from minitransformer.providers.models import (
    LOCAL,
    MINUTES_5,
    MODELS,
    Rules,
    UnknownModel,
    makers_name,
    why_no_rules,
)
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.providers.raw import Json
from minitransformer.providers.reported import Response
from minitransformer.providers.usage import Usage, total
from minitransformer.providers.validation import validated
from minitransformer.traffic.explain import doubts
from minitransformer.traffic.explain.bills import Bill, bill_of
from minitransformer.traffic.explain.doubts import NO_READ_COUNT
from minitransformer.traffic.explain.envelopes import Envelope, OtherFormat, opened
from minitransformer.traffic.records import numbered_records

# Some servers keep Claude Code's billing header in the prompt, and lose the prefix when it changes.
# One that takes it out reports a hit, and a reported hit is always believed.
ANY_SERVER = replace(LOCAL, keeps_billing_header=True)
_A_PROVIDERS = re.compile(r"claude|ft:|gpt-\d|o\d\b")  # "ft:" is OpenAI's for a fine-tuned model


@dataclass(frozen=True)
class Call:
    """Any request that was billed."""

    line: int  # or its place in a JSON array
    envelope: Envelope
    bill: Bill
    reported: Usage | None
    time: float  # guessed from its neighbours, if the envelope has none
    why_undiagnosed: str
    why_reads_unknown: str  # they are neither reported, nor to be worked out from the rules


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
    errors: dict[int, Exception] = {}
    failed, place_of_id, copies = 0, dict[str | int, int](), _Copies()
    for number, read in records:
        try:
            envelope = opened(read())
            call = envelope and _call(number, envelope, aliases or {}, copies)
        except (ValueError, RecursionError) as error:
            errors[number] = error.with_traceback(None)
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
        number = min(errors, key=lambda n: not isinstance(errors[n], OtherFormat), default=0)
        why = f"; {unit} {number}: {errors[number]}" if errors else ""
        raise ValueError(f"the log has no usable requests{why}")
    broken = [(number, str(error)) for number, error in errors.items()]
    repeats = len(records) - len(broken) - failed - len(calls)
    return Log(_in_order(_with_zeros(calls)), broken, repeats, failed, unit)


def prompt_in(envelope: Envelope, wire_format: Format, model: str, line: int) -> Prompt:
    prompt = wire_format.parse(envelope.body | {"model": model}, rules := _rules_of(model))
    blocks = list(prompt.blocks)
    for number, block in enumerate(blocks):
        is_data = block.kind != "text" and "base64" in block.text[:300]
        is_cut = envelope.cuts_data and (is_data or "litellm_truncated" in block.text)
        if is_cut or block.kind == "hidden":  # what we cannot see may differ, so it matches nothing
            blocks[number] = block._replace(kind="hidden", text=str(line))
    if rules is ANY_SERVER:  # a provider's markers and options mean nothing to it
        blocks = [b._replace(marker=None) if b.marker else b for b in blocks if b.kind != "schema"]
        return Prompt(model, rules, blocks)
    return replace(prompt, blocks=blocks)


class _Copies:
    """Each turn of a conversation repeats all the earlier ones. Only one copy of each is kept."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._blocks: dict[Block, Block] = {}

    def of_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._values.setdefault(repr(item), item) for item in value]
        return self._values.setdefault(repr(value), value)

    def of_prompt(self, prompt: Prompt) -> Prompt:
        return replace(prompt, blocks=[*map(self._blocks.setdefault, prompt.blocks, prompt.blocks)])


def _call(line: int, envelope: Envelope, aliases: Mapping[str, str], copies: _Copies) -> Call:
    response = validated(Response, envelope.response, "response")
    name = _model_name(envelope, response, aliases)
    model, cloud = makers_name(name)
    body = {field: copies.of_value(value) for field, value in envelope.body.items()}
    owner = ascii([envelope.owner, cloud, body.get("cache_salt")])
    envelope = envelope._replace(body=body, owner=owner)
    counts, prompt, why, lifetime = response.usage, None, "", MINUTES_5
    try:
        wire_format = _format_of(envelope, model)
        prompt = copies.of_prompt(prompt_in(envelope, wire_format, model, line))
        asked = {prompt.automatic, *(block.marker for block in prompt.blocks)}
        lifetime = min(filter(None, asked), default=prompt.rules.lifetimes[0])
    except ValueError as error:
        if counts is None:
            raise
        why = str(error).partition(". ")[0]  # the provider did take it, so it still counts
    runs = [run.usage(lifetime) for run in counts.billed_runs] if counts else []
    bill, reported = bill_of(envelope, name, response, runs), total(runs) if runs else None
    if prompt and reported:
        why = doubts.why_not_the_prompt(envelope, response, prompt, reported)
    why_reads_unknown = doubts.why_reads_unknown(envelope, model, prompt, reported)
    if why_reads_unknown not in ("", NO_READ_COUNT):
        bill, why = Bill(why_unpriced=why_reads_unknown), why_reads_unknown
    known = line, envelope, bill, reported, envelope.time or 0.0, why, why_reads_unknown
    return Request(*known, wire_format, prompt) if prompt else Call(*known)


def _model_name(envelope: Envelope, response: Response, aliases: Mapping[str, str]) -> str:
    name = str(envelope.body.get("model") or response.model)
    if alias := aliases.get(name) or aliases.get(name.rpartition("/")[2]):
        return alias
    if makers_name(name)[0] not in MODELS and response.model in MODELS:
        return response.model or name  # the request had a deployment's or a router's name
    is_llama_cpp = "timings" in envelope.response or str(response.model).endswith(".gguf")
    if is_llama_cpp and not _is_plain(makers_name(name)[0]):  # it takes any name for its model
        return "llama.cpp"
    return name


def _is_plain(model: str) -> bool:
    """A model that we do not know is taken to be behind a plain prefix cache."""
    return not (model in MODELS or _A_PROVIDERS.match(model) or why_no_rules(model))


def _rules_of(model: str) -> Rules:
    if model not in MODELS and not _is_plain(model):
        raise UnknownModel(model)
    return MODELS.get(model, ANY_SERVER)


def _format_of(envelope: Envelope, model: str) -> Format:
    provider, usage = _rules_of(model).provider, envelope.response.get("usage") or {}
    usual = MESSAGES if provider == "anthropic" else CHAT
    wire_format = format_of(envelope.body, envelope.url, usage) or usual
    if wire_format is MESSAGES and provider == "openai":
        raise ValueError(f"it is in Anthropic's format, and how that reached {model} is not known")
    return wire_format


def _with_zeros(calls: list[Call]) -> list[Call]:
    """vLLM and SGLang leave out a count of 0. So if a server ever gives one, none means 0."""

    def server(call: Call) -> tuple[str, str]:
        return call.envelope.url, str(call.envelope.body.get("model"))

    counting = {server(call) for call in calls if call.reported and not call.why_reads_unknown}
    for number, call in enumerate(calls):
        if call.why_reads_unknown != NO_READ_COUNT:
            continue
        if call.reported and server(call) in counting:
            calls[number] = replace(call, why_reads_unknown="")
        elif call.bill.tariff:  # it is priced as plain, so no saving can be set against that
            calls[number] = replace(call, why_undiagnosed=call.why_undiagnosed or NO_READ_COUNT)
    return calls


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
