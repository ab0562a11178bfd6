import uvloop

from pipeline.frontend.serving import serve_http
from pipeline.messages import ToFrontend
from pipeline.stage import run_child

if __name__ == "__main__":
    run_child(ToFrontend, lambda assignment, mailbox: uvloop.run(serve_http(assignment, mailbox)))
