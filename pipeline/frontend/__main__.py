import uvloop

from pipeline.frontend.serving import serve_http
from pipeline.messages import ToFrontend
from pipeline.stage import run_child

run_child(ToFrontend, lambda assignment, mailbox: uvloop.run(serve_http(assignment, mailbox)))
