"""Seeded programs that call a model, each healthy or with one fault, and a provider to bill them.

The provider has a tokenizer of its own, so `explain` has to work from the usage that it reports.
"""

import json
import random
import re
from array import array
from dataclasses import dataclass, replace
from itertools import accumulate
from zlib import crc32

from minitransformer.providers import anthropic, openai, prices, rules
from minitransformer.providers.ledger import Ledger
from minitransformer.providers.models import LOCAL, MODELS
from minitransformer.providers.prompt import Layout
from minitransformer.providers.usage import Usage
from minitransformer.store.index import shared_length
from tests.serving import BREAKPOINT, SONNET
from tests.traffic.explain.logs import MARKER, START, prose

KINDS = "agent", "chat", "retrieval", "fan-out"
OWN_SERVER = "a-model-of-our-own"
WAIT = 0.5  # seconds until each response begins


@dataclass(frozen=True)
class Program:
    kind: str
    model: str
    seed: int
    fault: str = ""
    sessions: int = 3

    def requests(self):
        """Each with its time. Sessions overlap, as those of several users would."""
        gap = 700 if self.fault.startswith("pauses") else 20
        timed = []
        for session in range(self.sessions):
            for turn in range(self._drawn("turns").randint(6, 8)):
                time = START + session * 2.5 * gap + turn * gap
                if self.kind == "fan-out":  # the first goes ahead, and the others follow together
                    time = START + session * 60 + turn / 100
                    time += 2 * (turn > 0 and self.fault != "all at once")
                timed.append((time, self._body(session, turn, time)))
        return sorted(timed, key=lambda each: each[0])

    def _drawn(self, *name):
        return random.Random(repr((self.kind, self.seed, name)))

    def _text(self, least, most, *name):
        return prose(repr((self.kind, self.seed, name)), self._drawn(*name).randint(least, most))

    def _body(self, session, turn, time):
        fault, draw, is_claude = self.fault, self._drawn(session, turn), self.model == SONNET
        mark = {SONNET: MARKER, "gpt-5.6": BREAKPOINT}.get(self.model, {})
        mark = {} if fault == "no markers" else mark
        if fault == "pauses, for an hour":
            mark = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

        examples = [f"Example: {self._text(3, 6, 'example', n)}\n" for n in range(6)]
        if fault == "examples shuffled":
            draw.shuffle(examples)
        clock = f"The time is {time % 86400:.2f}.\n"
        system = "".join(
            [clock * (fault == "clock on top"), *examples, self._text(110, 200, "rules")]
        )
        system = [{"type": "text", "text": system} | mark]
        system += [{"type": "text", "text": clock}] * (fault == "clock below")
        messages = self._messages(session, turn, mark)
        body = {"model": self.model, "max_tokens": 9, "messages": messages}

        if self.kind == "agent":
            names = ["find", "read", "write", "run"][: 4 - (fault == "tool added" and turn < 4)]
            if fault == "tools shuffled":
                names = names[:: draw.choice([1, -1])]
            body["tools"] = [self._tool(name) for name in names]
        if fault == "effort changes" and turn >= 3:
            body |= (
                {"output_config": {"effort": "low"}} if is_claude else {"reasoning_effort": "low"}
            )
        if fault == "cache off":
            body["cache_prompt"] = False
        goes_on = self.kind in ("agent", "chat")
        if is_claude:
            is_marked = goes_on or fault == "marker on the question"
            return body | {"system": system} | (mark if is_marked else {})
        if self.model == "gpt-5.6" and (not goes_on or fault == "no markers"):
            body["prompt_cache_options"] = {"mode": "explicit"}
        return body | {"messages": [{"role": "system", "content": system}, *messages]}

    def _tool(self, name):
        about, schema = self._text(4, 9, "tool", name), {"type": "object"}
        if self.model == SONNET:
            return {"name": name, "description": about, "input_schema": schema}
        return {"type": "function", "function": {"name": name, "description": about}}

    def _messages(self, session, turn, mark):
        def said(role, *texts):
            return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

        question = self._text(1, 3, "question", session, turn)
        if self.kind == "retrieval":
            found = self._drawn("found", session, turn).sample(range(60), 4)
            passages = [self._text(10, 20, "passage", n) + "\n" for n in found]
            is_one_text = self.seed % 2
            return [said("user", *(["".join(passages)] if is_one_text else passages), question)]
        if self.kind == "fan-out":
            message = said("user", self._text(150, 300, "document", session), question)
            message["content"][0] |= {} if self.fault == "marker on the question" else mark
            if self.fault == "question first":
                message["content"].reverse()
            return [message]
        turns = [[said("user", self._text(5, 15, "opening", session))]]
        for n in range(turn):
            answer = self._text(10, 40, "answer", session, n)
            if self.kind == "chat":
                turns.append(
                    [said("assistant", answer), said("user", self._text(2, 9, session, n))]
                )
                continue
            arguments = {"path": f"{session}/{n}", "lines": n}
            if self.fault == "keys sorted" and n < turn - 1:
                arguments = dict(sorted(arguments.items()))
            turns.append(self._call(f"call_{session}_{n}", arguments, answer))
        messages = [message for each in turns for message in each]
        return messages[-7:] if self.fault == "window" else messages

    def _call(self, name, arguments, result):
        if self.model == SONNET:
            use = {"type": "tool_use", "id": name, "name": "read", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": name, "content": result}
            return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
        call = {"id": name, "function": {"name": "read", "arguments": json.dumps(arguments)}}
        answer = {"role": "tool", "tool_call_id": name, "content": result}
        return [{"role": "assistant", "tool_calls": [call]}, answer]

    def healthy(self):
        """With pauses, the traffic stays as it is, and the markers last longer."""
        return replace(self, fault="pauses, for an hour" if self.fault == "pauses" else "")


def billed(program):
    """The log, and what it cost: in dollars, or on a server of one's own in tokens computed."""
    wire_format = anthropic if program.model == SONNET else openai
    ledger, earlier, records, cost = Ledger(), [], [], 0
    for time, body in program.requests():
        prompt = wire_format.parse(body, MODELS.get(program.model, LOCAL))
        blocks = [re.findall(r"\w{1,4}|[^\w ]", f"{b.role}: {b.text}") for b in prompt.blocks]
        tokens = array("I", (crc32(token.encode()) for block in blocks for token in block))
        layout = Layout([*accumulate(map(len, blocks))], len(tokens) + 4, tokens.tobytes(), 4)
        if program.model == OWN_SERVER:
            read = max((shared_length(tokens, each) for each in earlier), default=0)
            read = read // 16 * 16 * body.get("cache_prompt", True)
            usage = Usage(read, plain=layout.total - read)
            earlier.append(tokens)
            cost += usage.plain
        else:
            decision = rules.decide(rules.positions_of(prompt, layout), ledger, time)
            rules.record(decision, ledger, time, time + WAIT)
            usage = decision.usage
            cost += prices.dollars(program.model, usage)
        response = {"usage": wire_format.usage_json(usage)}
        times = {"timestamp": time, "response_began": time + WAIT}
        records.append(times | {"request": body, "response": response})
    return records, cost
