"""The capstone, in which a student writes an engine. `brief.md` is what they are told.

`solution/` is the reference. The starter files are made from it, by taking the bodies out. `marks`
has each stage's checks, `grading` runs them, and `showing` runs a finished engine on a real model.
"""

STAGES = ("stage1_model", "stage2_decode", "stage3_prefill", "stage4_store", "stage5_pages")
