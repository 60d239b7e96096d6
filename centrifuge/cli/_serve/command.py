"""`centrifuge serve`: checks what it can before a model loads, and then starts transformers' server."""

import argparse
import contextlib
import importlib.util
import socket
import threading
import time

import transformers

from centrifuge.cli._shared import machine
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.methods import Methods

_OLDEST = 5, 27  # the server's insides change with most releases


def missing() -> str | None:
    """Why the server cannot start in this environment."""
    absent = [name for name in ("fastapi", "openai", "uvicorn") if importlib.util.find_spec(name) is None]
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        absent.append(f"transformers {_OLDEST[0]}.{_OLDEST[1]} or later")
    return f"it needs {', '.join(absent)}; install them, or in a clone run pip install '.[serve]'" if absent else None


def _bound(host: str, port: int) -> socket.socket:
    """A bound socket, which listens only once the model has loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port} ({error}); choose another --port or --host") from None
    return listener


def _announce(listener: socket.socket, host: str, port: int, name: str) -> None:
    """Prints the address once it takes requests. uvicorn names no address for a socket that it was given."""
    while listener.fileno() >= 0:
        with contextlib.suppress(OSError), socket.create_connection((host, port)):
            print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
            return
        time.sleep(0.1)


def run(options: argparse.Namespace) -> int:
    methods = Methods.of(options)
    if reason := missing():
        raise UsageError(reason)
    from centrifuge.cli._serve import server

    settings = server.parse([options.model, *options.others])
    if options.bof4 and settings["quantization"]:
        raise UsageError("--bof4 and --quantization both quantize the weights; choose one")
    if options.decode_budget and settings["continuous_batching"]:
        raise UsageError(
            "--continuous-batching copies out the whole cache at each step; leave it or --decode-budget out"
        )
    if settings["api_server_count"] != 1:
        raise UsageError("--api-server-count is not supported; leave it out")
    settings |= {"device": str(machine.pick_device(options.device))} if options.device else {}
    settings |= {"dtype": options.dtype or "auto", "host": options.host, "port": options.port}
    with _bound(options.host, options.port) as listener:
        arguments = listener, *listener.getsockname()[:2], methods.describe(options.model)
        threading.Thread(target=_announce, args=arguments, daemon=True).start()
        try:
            server.Server(methods, listener, settings, options.base)
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"cannot serve {options.model}: {error}") from None
    return 0
