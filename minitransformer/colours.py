"""One colour for each idea, in the terminal and in every figure. Safe for colour-blind readers."""

REUSED = "#0072B2"
COMPUTED = "#E69F00"
ATTENTION = "#CC79A7"
WHOLE_MODEL = "#009E73"
REFERENCE = "#777777"  # counts, floors and other libraries
