from typing import Any

from pipeline.messages import Ready, ToTokenizer
from pipeline.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.tokenizer_proc.tokenizer import Tokenizer
from pipeline.transport import Mailbox


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    stage = Tokenizer(assignment.model, assignment.open_notes())
    mailbox.send(SUPERVISOR, Ready(assignment.name))
    serve(stage, mailbox, assignment.name)


if __name__ == "__main__":
    run_child(ToTokenizer, main)
