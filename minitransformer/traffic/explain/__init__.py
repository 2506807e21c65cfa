"""Why a log's requests missed the cache, and what mending that would save.

The usage that was reported is the truth. A replay under the cache's rules only explains it.

Reading the log
    envelopes, outcomes   find the request and its usage, whichever tool logged them
    log                   makes requests of them, and `bills` prices those
    doubts                says which of them get no verdict, and why

The facts
    kin, differences      the earlier request that each shares most with, and where they part
    sizes                 where each block falls among the reported tokens
    replay                what each should have read. It and `kin` use the tree in `prefixes`
    accounting            each token that was not read is new, or is one of the `losses`
    causes                what each loss is blamed on

The advice
    findings              which losses are one fault, and which faults are worth mending
    fixes, moves          the plain changes that a person might make, built from `edits`
    templates             which text is fixed, for `moves`
    markers               the ways in which the markers could then be placed
    trials                replays those, and keeps the best

`report` adds it all up, `changes` shows a fix, and `text` and `as_json` print the report.
"""
