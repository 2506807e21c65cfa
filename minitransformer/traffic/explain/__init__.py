"""Why a log's requests missed the cache, and what mending that would save.

`log` reads the requests, and `billing` replays them under the provider's rules. `history` finds
the earlier request that is most like each one, `differences` says how the two differ, and `causes`
why that missed. `fixes` rewrites the log, and `report` replays it again to price each fix.
"""
