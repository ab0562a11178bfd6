from pathlib import Path
from typing import Any

from pipeline.checkpoint.vocabulary import read_vocabulary
from pipeline.detok_proc.detokenizer import Detokenizer
from pipeline.messages import Ready, ToDetokenizer
from pipeline.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.transport import Mailbox


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    model = assignment.model
    vocabulary = read_vocabulary(Path(model.folder), model.architecture.vocab_size)
    [engine] = assignment.peers["engine"]
    stage = Detokenizer(assignment.name, engine, vocabulary, model.markup, assignment.open_notes())
    mailbox.send(SUPERVISOR, Ready(assignment.name))
    serve(stage, mailbox, assignment.name)


if __name__ == "__main__":
    run_child(ToDetokenizer, main)
