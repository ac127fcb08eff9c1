"""`turbo serve`, and `turbo serve api_server`, which has LMDeploy's defaults."""

import argparse
import functools
import ipaddress
import logging
import os
import signal
import ssl
import sys
from collections.abc import Mapping
from typing import Any

from turbo import files
from turbo.cli import lmdeploy_flags
from turbo.cli.flags import add_config_arguments, add_engine_arguments, engine_config, given_fields
from turbo.config import keeping_reasoning, read_chat_template
from turbo.errors import Error
from turbo.serve.settings import MAX_REPLICAS, ServerConfig

logger = logging.getLogger(__name__)

_API_SERVER = "--like-lmdeploy"


def with_mode(arguments: list[str]) -> list[str]:
    """Makes a flag of `api_server`. argparse cannot mix flags with an optional word that comes before MODEL."""
    if arguments[:2] != ["serve", "api_server"]:
        return arguments
    return ["serve", _API_SERVER, *lmdeploy_flags.respelt(arguments[2:])]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [api_server] MODEL [flags]"
    parser.epilog = (
        "api_server keeps LMDeploy's defaults: it listens on every address, allows every origin, "
        "and leaves reasoning in the text unless there is --reasoning-parser."
    )
    parser.add_argument(_API_SERVER, dest="api_server", action="store_true", help=argparse.SUPPRESS)
    add_server_arguments(parser)
    add_engine_arguments(parser)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat-template", metavar="FILE", help="a ChatTemplateConfig in JSON")

    group = parser.add_argument_group("network")
    group.add_argument("--server-name", "--host", metavar="ADDRESS", help="where to listen; by default 127.0.0.1")
    group.add_argument("--server-port", "--port", type=_port, default=23333, metavar="N", help="default: %(default)s")
    group.add_argument("--api-keys", nargs="*", action="extend", metavar="KEY", help="also from TURBO_API_KEYS")
    group.add_argument("--ssl", action="store_true", help="serve HTTPS, with SSL_CERTFILE and SSL_KEYFILE")
    group.add_argument("--allow-origins", nargs="+", metavar="ORIGIN", help="the web pages that may call the server")
    group.add_argument("--allow-methods", nargs="+", default=["*"], metavar="METHOD", help="for them; by default all")
    group.add_argument("--allow-headers", nargs="+", default=["*"], metavar="HEADER", help="for them; by default all")
    group.add_argument("--allow-credentials", action="store_true", help="let them send cookies")
    group.add_argument("--proxy-url", metavar="URL", help="register with LMDeploy's proxy")

    group = parser.add_argument_group("replicas", "Several engines behind one port, on Ray Serve.")
    group.add_argument("--replicas", type=_replicas, metavar="N", help="how many, each with its own tp x pp cards")
    group.add_argument("--ray-address", metavar="ADDRESS", help="a cluster's HOST:PORT or auto; by default a local Ray")

    add_config_arguments(parser.add_argument_group("requests"), kind=ServerConfig)
    lmdeploy_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    # FastAPI takes long to import, and no other command needs it.
    from turbo.serve.announce import announce
    from turbo.serve.app import Access
    from turbo.serve.listener import reserve_port
    from turbo.serve.process import Entrance, serve_engine, serve_replicas
    from turbo.serve.recipe import Recipe

    # All that can be wrong with the command is found before the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    lmdeploy_flags.report(args)
    config, engine_settings = ServerConfig(**given_fields(args, ServerConfig)), engine_config(args)
    if args.api_server:
        engine_settings = keeping_reasoning(engine_settings)
    template, sampling = read_chat_template(args.chat_template), _generation_config(config.generation_config)
    origins = args.allow_origins or (["*"] if args.api_server else [])
    access = Access(_keys(args.api_keys), origins, args.allow_methods, args.allow_headers, args.allow_credentials)
    tls = _tls() if args.ssl else None
    host = args.server_name if args.server_name is not None else "0.0.0.0" if args.api_server else "127.0.0.1"
    recipe = Recipe(args.model, config.model_name or args.model, engine_settings, template, config, sampling)

    with reserve_port(host, args.server_port) as listener:
        if not access.keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("anyone who can reach %s may use the model: there is no --api-keys", host)
        ready = functools.partial(announce, recipe.name, listener, secure=args.ssl, proxy=args.proxy_url)
        entrance = Entrance(listener, tls, access, ready)
        if args.replicas or args.ray_address is not None:
            serve_replicas(recipe, entrance, args.replicas or 1, args.ray_address)
        else:
            serve_engine(recipe, entrance)


def _replicas(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_REPLICAS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to {MAX_REPLICAS}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _keys(given: list[str] | None) -> list[str]:
    keys = [key.strip() for key in given or ()] + os.environ.get("TURBO_API_KEYS", "").split()
    if not all(keys) or (given is not None and not keys):
        raise Error("--api-keys has an empty key, which would leave the server open: is a variable unset?")
    return keys


def _generation_config(source: str) -> Mapping[str, Any] | None:
    """None stands for the model's own."""
    if source in ("auto", "lmdeploy"):
        return None if source == "auto" else {}
    path = files.typed_path(source)
    return files.read_json(path / "generation_config.json" if path.is_dir() else path, Error)


def _tls() -> ssl.SSLContext:
    certificate, key = os.environ.get("SSL_CERTFILE"), os.environ.get("SSL_KEYFILE")
    if not certificate:
        raise Error("--ssl needs the variables SSL_CERTFILE and SSL_KEYFILE to name a certificate and its key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(files.typed_path(certificate), files.typed_path(key) if key else None)
    except OSError as cause:
        raise Error(f"cannot use SSL_CERTFILE={certificate} with SSL_KEYFILE={key or ''}: {cause}") from None
    return context
