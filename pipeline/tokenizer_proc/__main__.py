from pathlib import Path
from typing import Any

from pipeline.checkpoint.tokenizer import read_special_tokens
from pipeline.messages import Ready, ToTokenizer
from pipeline.stage import SUPERVISOR, Assignment, run_child, serve
from pipeline.tokenizer_proc.encoder import Encoder
from pipeline.tokenizer_proc.loading import load_tokenizer
from pipeline.tokenizer_proc.template import ChatTemplate
from pipeline.tokenizer_proc.tokenizer import Tokenizer
from pipeline.transport import Mailbox


def main(assignment: Assignment, mailbox: Mailbox[Any]) -> None:
    folder, source = Path(assignment.model.folder), assignment.model.chat_template
    template = ChatTemplate(source, read_special_tokens(folder)) if source else None
    stage = Tokenizer(Encoder(load_tokenizer(folder)), template, assignment.open_notes())
    mailbox.send(SUPERVISOR, Ready(assignment.name))
    serve(stage, mailbox, assignment.name)


run_child(ToTokenizer, main)
