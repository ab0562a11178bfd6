import gc
from typing import Any

from pipeline.engine_proc.backends import build_cache, create_backend
from pipeline.engine_proc.backends.base import Team
from pipeline.engine_proc.engine import Engine
from pipeline.engine_proc.sampling.grammar import Guides
from pipeline.ipc.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToEngine
from pipeline.messages.status import Capacity


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    [detokenizer] = assignment.peers["detokenizer"]
    build_cache.fall_back_to(assignment.socket_folder)
    team = Team(assignment.meeting_file, assignment.peers["rank"], mailbox.send)
    backend = create_backend(assignment.settings, assignment.model, team)
    guides = Guides(assignment.model)
    if assignment.model.has_logits:  # so that the first constraint need not wait for it
        guides.preload()
    # A full collection of everything that torch imports would pause the streams.
    gc.collect()
    gc.freeze()
    mailbox.connect(detokenizer)
    name, limits = assignment.name, backend.limits
    capacity = Capacity(
        limits.max_model_len, limits.max_num_seqs, limits.cached_tokens, backend.arithmetic
    )
    mailbox.send(SUPERVISOR, Ready(name, capacity))
    serve(Engine(name, detokenizer, backend, guides, assignment.open_notes()), mailbox, name)


if __name__ == "__main__":
    run_child(ToEngine, main)
