"""The steps of each operation: their arguments, and the launches that run them on a GPU.

A class here mirrors the struct of its name in steps.h or prompt.h, which describes the fields. The comment on top of
each .cu file gives the layout that its grid follows. strata/program/ops records these steps.
"""
