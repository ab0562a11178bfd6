"""The frontend process's entry point."""

import uvloop

from pipeline.frontend.server import serve_http
from pipeline.ipc.stage import run_child
from pipeline.messages.inboxes import ToFrontend

if __name__ == "__main__":
    run_child(ToFrontend, lambda args, mailbox: uvloop.run(serve_http(args, mailbox)))
