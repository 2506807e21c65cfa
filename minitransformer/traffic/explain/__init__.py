"""Why a log's requests missed the cache, and what mending that would save.

log          reads the requests
billing      replays them under the provider's rules
history      finds the earlier request that is most like each one
differences  says how the two differ, comparing `segments`
causes       says why that was a miss
fixes        gives the advice, and the log as it would then be (`edits`, `rewriting`)
report       prices each fix by replaying that log, and `text` prints it
"""
