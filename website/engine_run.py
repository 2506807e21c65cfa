"""A run of the engine's own core, with what each slot holds after every step."""

from dataclasses import replace
from typing import Any

import minitransformer as mt
from minitransformer.engine.request import Batch, Request, Sample
from minitransformer.kernels.tuning import CPU
from minitransformer.traffic.units import counted

PAGE_SIZE, CHUNK, STORED_TOKENS = 4, 8, 40
RULES = "You work at the town library. Be brief."
ARRIVALS = {  # by the step before which it comes: a name, a prompt, and the reply's length
    0: ("A", f"{RULES} We open at", 8),
    4: ("B", f"{RULES} We lend books and", 6),
    7: ("C", "Once upon a time, in a small village by the sea, there lived a", 5),
    14: ("D", "The three primary colours of light are red, green and", 3),
    17: ("E", f"{RULES} We open on", 3),
}


class Run:
    """Its sizes are small enough to see."""

    def __init__(self, engine: mt.Engine) -> None:
        tuning = replace(
            CPU, page_size=PAGE_SIZE, key_tile=64, chunk_sizes=(CHUNK,), batch_sizes=(4,)
        )
        budget = STORED_TOKENS * engine.model.config.kv_bytes_per_token
        self.engine, self.spell = engine, engine.tokenizer.spell
        self.core = mt.PrefixStore(budget, ttl=None, tuning=tuning).thread.core
        self.store: Any = self.core.store
        self.names: dict[Request, str] = {}
        self.words: dict[int, str] = {}  # the token that was last written in each slot
        # What happens in one step: in words, to each slot, and to which requests.
        self.events: list[str] = []
        self.marks: dict[int, str] = {}
        self.ran: list[Request] = []
        self.copied_from = 0
        _after(self.core.runner, "run", self._note_batch)
        _after(self.store.pool, "copy_page", self._note_copy)
        _after(self.store, "_forget", self._note_eviction)

    def steps(self) -> dict[str, Any]:
        steps: list[dict[str, Any]] = []
        while len(steps) <= max(ARRIVALS) or self.core.has_work:
            self.events, self.marks = [], {}
            stored, used, counts = (
                self._stored_slots(),
                self._used_slots(),
                self.store.counts.copy(),
            )
            if len(steps) in ARRIVALS:
                name, prompt, length = ARRIVALS[len(steps)]
                self.names[request := self.engine.request(prompt, length)] = name
                self.core.add(request)
                self.events.append(f"{name} arrives, with {request.prompt_length} tokens.")
            for request, sample in self.core.step():
                if isinstance(sample, Sample):
                    word = self.spell([sample.token]).replace("\n", "↵").strip() or " "
                    self.events.append(f"{self.names[request]} writes “{word}”.")
            counts = self.store.counts - counts
            self._note_ends(counts, stored, used)
            totals = {"reused": counts["read_tokens"], "evicted": counts["evicted_tokens"]}
            steps.append(self._state() | totals)
        pages = max(self.words) // PAGE_SIZE + 1
        return {"pages": pages, "pageSize": PAGE_SIZE, "budget": STORED_TOKENS, "steps": steps}

    def _note_copy(self, source: int, target: int) -> None:
        self.copied_from = source

    def _note_eviction(self, slots: list[int], reason: str) -> None:
        self.marks |= dict.fromkeys(slots, "evicted")

    def _note_batch(self, batch: Batch) -> None:
        self.ran = [row.request for row in batch.rows]
        names = ", ".join(self.names[each] for each in self.ran)
        for row in batch.rows:
            slots = self.store.pages.slots(row.request.table, 0, row.end)
            self.words |= {s: self.spell([row.request.tokens[n]]) for n, s in enumerate(slots)}
            self.marks |= dict.fromkeys(slots[row.start :], "new")
            if batch.is_prefill and row.start == row.request.cached_tokens > 0:
                self._note_hit(names, slots[: row.start])
        if batch.is_prefill:
            self.events.append(f"{names} prefills {counted(batch.rows[0].count, 'token')}.")
        else:
            self.events.append(f"This is a decode for {names}." if names else "Nobody is running.")

    def _note_hit(self, name: str, slots: list[int]) -> None:
        whole = len(slots) - len(slots) % PAGE_SIZE
        self.marks |= {slot: "shared" if n < whole else "copied" for n, slot in enumerate(slots)}
        ways = [f"shares {counted(whole // PAGE_SIZE, 'page')}"] if whole else []
        if slots[whole:]:
            pages = f"from page {self.copied_from} to page {slots[-1] // PAGE_SIZE}"
            ways.append(f"copies {counted(len(slots) - whole, 'token')} {pages}")
        self.events.append(f"It finds {len(slots)} in the store, so {name} {' and '.join(ways)}.")

    def _note_ends(self, counts: dict[str, int], stored: set[int], used: set[int]) -> None:
        """`stored` and `used` are the slots that the store and the requests had before the step."""
        self.events += [f"{self.names[each]} ends." for each in self.ran if each.status == "over"]
        if counts["evicted_tokens"]:
            evicted = counted(counts["evicted_tokens"], "token")
            self.events.append(f"To make room, the store evicts {evicted}.")
        if counts["written_tokens"]:
            self.events.append(f"The store takes {counted(counts['written_tokens'], 'new token')}.")
        if released := sorted(stored - self._stored_slots() - self.marks.keys()):
            self.marks |= dict.fromkeys(released, "released")
            page = released[0] // PAGE_SIZE
            self.events.append(f"It keeps the copy, and releases the original in page {page}.")
        freed = used - self._stored_slots() - self._used_slots()
        self.marks = dict.fromkeys(freed, "freed") | self.marks

    def _used_slots(self) -> set[int]:
        tables = [request.table for request in self.core.scheduler.running]
        return {slot for table in tables for slot in self.store.pages.slots(table, 0, table.length)}

    def _stored_slots(self) -> set[int]:
        slots, nodes = set(), [self.store.index.root]
        while nodes:
            slots.update((node := nodes.pop()).handles)
            nodes += node.children.values()
        return slots

    def _state(self) -> dict[str, Any]:
        store, running = self.store, self.core.scheduler.running
        stored, used = self._stored_slots(), self._used_slots()
        slots = {
            slot: {
                "word": self.words[slot],
                "kind": "stored" if slot in stored else "running" if slot in used else "empty",
                "mark": self.marks.get(slot, ""),
            }
            for slot in sorted(stored | used | self.marks.keys())
        }
        holders = {
            page: [self.names[job] for job in running if page in job.table.pages]
            + ["store"] * (page in store.tokens_in_page)
            for page in store.pages.holders
        }
        return {
            "events": self.events,
            "requests": list(map(self._request, self.names)),
            "holders": holders,
            "slots": slots,
            "stored": store.index.num_tokens,
            "tree": [[run.depth, self.spell(run.tokens)] for run in store.index.runs()],
        }

    def _request(self, request: Request) -> dict[str, Any]:
        tokens, reused, prompt = request.tokens, request.cached_tokens, request.prompt_length
        done = prompt if request.status == "over" else min(request.table.length, prompt)
        cuts = (0, reused), (reused, done), (done, prompt), (prompt, len(tokens))
        return {
            "name": self.names[request],
            "state": "ended" if request.status == "over" else request.status,
            "ran": request in self.ran,
            "parts": [self.spell(tokens[start:end]) for start, end in cuts],
            "table": list(request.table.pages),
            "length": request.table.length,
        }


def _after(owner: object, method: str, note: Any) -> None:
    """From now on, `note` is given the arguments of each call of that method."""
    original = getattr(owner, method)

    def noted(*arguments: Any) -> Any:
        result = original(*arguments)
        note(*arguments)
        return result

    setattr(owner, method, noted)
