"""Serves an exported model over HTTP."""

import argparse
import dataclasses
import os
import socket
import sys
from collections.abc import Sequence

from ..errors import UserError, import_extra, require
from .limits import Limits

_MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("classifiers-serve", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file that `classifiers export` wrote")
    add(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1). Any but loopback needs a token in "
        "the environment variable CLASSIFIERS_SERVE_TOKEN",
    )
    add("--port", type=int, default=8000, help="the port, or 0 for a free one (default: 8000)")
    add("--provider", default="cpu", help="cpu (the default), openvino, cuda or another by name")
    add("--threads", type=_positive, metavar="N", help="how many cores to use (default: all)")
    add(
        "--batch-size",
        type=_positive,
        default=4,
        metavar="N",
        help="the most images in one forward pass (default: 4)",
    )
    add(
        "--intensity-range",
        metavar="LOW,HIGH",
        help="the values of black and white in images of more than 8 bits, or `image`",
    )
    for limit in dataclasses.fields(Limits):
        text = f"the limit on {limit.metadata['help']} (default: {limit.default:,})"
        option = "--" + limit.name.replace("_", "-")
        add(option, type=_positive, default=limit.default, metavar="N", help=text)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _serve(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(args: argparse.Namespace) -> None:
    for module in _MODULES:
        import_extra(module, "runtime:serve", " ".join(_MODULES).replace("_", "-"))
    import uvicorn

    from ..model import Model
    from .app import TOKEN_VARIABLE, create_app, is_loopback

    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    require(
        token or is_loopback(args.host),
        f"Other machines can reach --host {args.host}, so set {TOKEN_VARIABLE} to a long secret. "
        "Clients must then send it as `Authorization: Bearer TOKEN`.",
    )
    require(token.isascii(), f"{TOKEN_VARIABLE} must be ASCII, since it is sent in a header.")
    model = Model(
        args.model,
        reject_unknown=None,
        intensity_range=args.intensity_range,
        provider=args.provider,
        batch_size=args.batch_size,
        num_threads=args.threads,
    )
    limits = Limits(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Limits)})
    config = uvicorn.Config(create_app(model, limits, token), log_level="warning", access_log=False)
    with _listen(args.host, args.port) as listener:
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(f"Serving {args.model} at http://{host}:{listener.getsockname()[1]}/", flush=True)
        if not model.rejects_unknown:
            print("The file holds no features of its training images, so none is marked unknown.")
        uvicorn.Server(config).run([listener])  # on a signal, it finishes the requests in flight


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen there: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
