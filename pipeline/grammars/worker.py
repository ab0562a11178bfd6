"""A grammar worker, which builds grammars and computes masks."""

import signal
import time
from functools import lru_cache

from llguidance import LLMatcher

from pipeline.errors import RequestError, StartupError
from pipeline.grammars.build import build_grammar
from pipeline.grammars.channel import Channel, wait
from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.protocol import JOBS, Advance, Check, Checked, Failed, Invalid, Mask, Open

CPU_SECONDS = 5.0  # for one job


class Worker:
    """Keeps a matcher for each open request, and caches the last compiled grammar."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._compile = lru_cache(maxsize=1)(compiler.compile)
        self._matchers: dict[str, tuple[LLMatcher, int]] = {}  # with a bitmask of extra stop ids

    def serve(self, channel: Channel) -> None:
        while not channel.closed:
            wait([channel], None)
            for message in map(JOBS.decode, channel.receive()):
                if isinstance(message, (Advance, Open, Check)):
                    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # SIGPROF ends the process
                    channel.send(self.answer(message))
                    channel.flush()
                else:  # a Close
                    self._matchers.pop(message.id, None)

    def answer(self, job: Check | Open | Advance) -> Checked | Mask | Invalid | Failed:
        try:
            match job:
                case Check(id):
                    return Checked(id, build_grammar(self._compiler, job))
                case Open(id, _, grammar, stop_token_ids, output):
                    stops = sum(1 << n for n in stop_token_ids - self._compiler.model.eos_token_ids)
                    self._matchers[id] = self._compile(grammar).deep_copy(), stops
                    return self._mask(id, output)
                case Advance(id, tokens):
                    return self._mask(id, tokens)
        except RequestError as error:
            return Invalid(job.id, error.message, error.param)
        except StartupError as error:
            return Failed(job.id, str(error))

    def _mask(self, id: str, tokens: list[int]) -> Mask:
        began = time.thread_time()
        matcher, stops = self._matchers[id]
        matcher.consume_tokens(tokens)
        bits = matcher.compute_bitmask()
        if matcher.is_error():  # its mask would allow the end token
            raise RequestError(matcher.get_error())
        if stops:  # they may be control tokens, which no text matches
            allowed = int.from_bytes(bits, "little")
            if matcher.is_accepting() or not self._compiler.text_tokens & ~allowed:
                bits = (allowed | stops).to_bytes(len(bits), "little")
        return Mask(id, bits, time.thread_time() - began)
