"""The tokenizer process's entry point."""

from typing import Any

from pipeline.ipc.stage import SUPERVISOR, ProcessArgs, run_child, serve
from pipeline.ipc.transport import Mailbox
from pipeline.messages.control import Ready
from pipeline.messages.inboxes import ToTokenizer
from pipeline.tokenizer_proc.tokenizer import Tokenizer


def main(args: ProcessArgs, mailbox: Mailbox[Any]) -> None:
    stage = Tokenizer(args.model, args.open_in_flight_record())
    mailbox.send(SUPERVISOR, Ready(args.name))
    serve(stage, mailbox, args.name)


if __name__ == "__main__":
    run_child(ToTokenizer, main)
