import sys

if sys.orig_argv[-1].startswith("pipeline.engine_proc"):
    from tests.support.engine.mock_gpu import install_mock_gpu

    install_mock_gpu()
