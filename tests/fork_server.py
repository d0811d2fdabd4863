"""Runs the command in forks of a process that has already imported it: `fork_server.py SOCKET`.

The tests start the command a thousand times, and importing it takes longer than most of those runs.
"""

import gc
import importlib
import json
import os
import socketserver
import sys
import traceback

# Not the `cli` package, which looks at its streams and variables as it is imported.
PRELOADED = """typer typer.core rich.console rich.progress rich.table requests pypi_simple vllm_kiln.api.building
vllm_kiln.api.rehearsing vllm_kiln.api.retargeting vllm_kiln.api.resolving vllm_kiln.workflows.setup
vllm_kiln.workflows.matrix.run vllm_kiln.workflows.index.publish vllm_kiln.smoke.suite"""


def run_command(request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    for descriptor, path in enumerate((os.devnull, request["out"], request["err"])):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    sys.argv = ["vllm-kiln", *request["arguments"]]
    status = 0
    try:
        importlib.import_module("vllm_kiln.cli.main").main()
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        request = json.loads(self.rfile.readline())
        if not (child := os.fork()):
            run_command(request)
        self.wfile.write(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def service_actions(self):
        super().service_actions()
        if os.getppid() != PARENT:
            os._exit(0)


if __name__ == "__main__":
    PARENT = os.getppid()
    for name in PRELOADED.split():
        importlib.import_module(name)
    importlib.import_module("vllm_kiln.diagnose.signatures").load_catalogue()
    gc.freeze()  # Or each fork's collector would copy every page.
    with Server(sys.argv[1], Handler) as server:
        server.serve_forever()
