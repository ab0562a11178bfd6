import sys

if sys.orig_argv[-1].startswith("pipeline.engine_proc"):
    from tests.support.engine.no_gpu import pass_for_a_gpu

    pass_for_a_gpu()
