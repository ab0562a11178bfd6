from pathlib import Path
from typing import Any

from pipeline.detok_proc.detokenizer import Detokenizer
from pipeline.ipc.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToDetokenizer
from pipeline.text.vocabulary import read_vocabulary


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    model = assignment.model
    vocabulary = read_vocabulary(Path(model.folder), model.architecture.vocab_size)
    [engine] = assignment.peers["engine"]
    stage = Detokenizer(assignment.name, engine, vocabulary, model.markup, assignment.open_notes())
    mailbox.send(SUPERVISOR, Ready(assignment.name))
    serve(stage, mailbox, assignment.name)


if __name__ == "__main__":
    run_child(ToDetokenizer, main)
