"""The causes of a miss. Each file has some, with how they are found, told and mended.

A request is compared with the earlier one that is most like it. It can lose tokens in two ways: by
not reading all that the two begin with, and by differing early, ahead of more that they share.
"""

from collections.abc import Iterator
from dataclasses import replace

from minitransformer.traffic.explain.causes import (
    conversations,
    markers,
    settings,
    templates,
    timing,
)
from minitransformer.traffic.explain.causes.case import Case, Miss, Told

# In each list, the first that applies is the cause.
BEFORE_THE_DIFFERENCE = (
    markers.below_minimum,
    timing.parallel,
    timing.unexplained,
    timing.expired,
    markers.out_of_reach,
    settings.other_model,
    settings.other_setting,
    markers.never_written,
    markers.nearly_long_enough,
)
AFTER_THE_DIFFERENCE = (
    settings.other_tools,
    conversations.edited_history,
    templates.changing_text,
    markers.written_in_vain,
)


def misses(case: Case) -> Iterator[Miss]:
    if not case.has_hit_in_full:
        for causes in (BEFORE_THE_DIFFERENCE, AFTER_THE_DIFFERENCE):
            if miss := next(filter(None, (cause(case) for cause in causes)), None):
                is_small = miss.tokens < case.usage.prompt / 10
                yield replace(miss, told=Told.IF_IT_PAYS) if is_small else miss
