from typing import Any

from pipeline.ipc.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToTokenizer
from pipeline.tokenizer_proc.tokenizer import Tokenizer


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    stage = Tokenizer(assignment.model, assignment.open_notes())
    mailbox.send(SUPERVISOR, Ready(assignment.name))
    serve(stage, mailbox, assignment.name)


if __name__ == "__main__":
    run_child(ToTokenizer, main)
