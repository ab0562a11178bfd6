"""The self-test on a few tokens: the interpreter would take minutes for the whole of it."""

import sys

from pipeline.commands import self_test

self_test.CASES, self_test.OUTPUT_TOKENS = {"a few tokens": ([[1, 2, 3]], True)}, 2
sys.exit(self_test.main())
