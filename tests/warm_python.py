"""A `python SCRIPT ARGUMENT...` that starts with torch imported, which saves each test seconds.

Run as a program, this is a server that forks for each client. The fork takes the client's files,
folder and environment, and runs `sitecustomize` as a new Python would. It is no child of the
launcher, so tests of signals, process trees or file protection need a real Python.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading

_CLIENT = """\
#!{python} -IS
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
socket.send_fds(server, [b"\\n"], [0, 1, 2])
server.sendall(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
status = int(server.makefile().readline())
os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
"""


@contextlib.contextmanager
def serving(folder):
    """Gives the path of the executable."""
    address, client = str(folder / "socket"), folder / "python"
    client.write_text(_CLIENT.format(python=sys.executable, address=address))
    client.chmod(0o755)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, __file__, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        yield str(client)
    finally:
        server.kill()
        server.wait()


def _fork_for_each_client(listener):
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()


def _stand_between(client, job):
    """Passes the job's status to the client, and the client's death to the job."""

    def end_with_the_client():
        client.recv(1)
        os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=end_with_the_client)
    watcher.start()
    status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
    client.sendall(b"%d\n" % status)
    watcher.join()


def _become(client):
    files = socket.recv_fds(client, 1, 3)[1]
    sys.argv[:], folder, environment = json.loads(client.makefile().readline())
    os.setsid()
    if job := os.fork():
        _stand_between(client, job)
    client.close()
    for standard, file in enumerate(files):
        os.dup2(file, standard)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))


if __name__ == "__main__":
    gc.disable()
    importlib.import_module("torch._dynamo")  # every optimizer imports it
    gc.freeze()
    gc.enable()
    _become(_fork_for_each_client(socket.socket(fileno=int(sys.argv[1]))))
    runpy.run_path(sys.argv[0], run_name="__main__")
