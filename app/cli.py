"""The `gradwire-server` command."""

import argparse
import dataclasses
import json
import os
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import app
from app import logs, machine
from app.errors import SetupError
from app.settings import Limits, Settings
from app.store import database
from app.store.keys import Keys


def _integer(least: int, most: int = 1 << 62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            bounds = f"from {least} to {most}" if most < 1 << 62 else f"of at least {least}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(text)

    return parse


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(words)}")
        return text

    return parse


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return text


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


_FLAGS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "host": (str, "HOST", "the address to listen on; any but loopback needs a key"),
    "port": (_integer(0, 65535), "PORT", "0 takes a free one"),
    "state_dir": (_path, "DIR", "where keys, tensors, programs and jobs are kept"),
    "tls_cert": (_path, "FILE", "serve HTTPS, with this PEM certificate chain"),
    "tls_key": (_path, "FILE", "its private key, unless that is in the same file"),
    "log_format": (_one_of(*logs.FORMATS), "auto|json|text", "auto is text on a terminal"),
    "log_requests": (_one_of("on", "off"), "on|off", "a line in the log for each request"),
    "workers": (_integer(1, 1024), "N", "CPU worker processes, each with one call at a time"),
    "spare_workers": (_integer(0, 1024), "N", "the most extra ones, for users who have none"),
    "threads": (_integer(1, 1024), "N", "threads that the running calls share"),
    "ray": (_address, "HOST:PORT", "compute on this Ray cluster, with --workers on each node"),
    "max_body_bytes": (_integer(1), "N", "the largest request body, packed or unpacked"),
    "max_call_bytes": (_integer(1), "N", "results and working memory of one call"),
    "max_work_bytes": (_integer(1), "N", "the same, of all calls that run together"),
    "max_kept_bytes": (_integer(0), "N", "what `keep` has made, of all users"),
    "max_connections": (_integer(1), "N", "open connections"),
    "max_buffer_bytes": (_integer(1), "N", "bodies and replies of all calls in flight"),
    "max_queue": (_integer(0), "N", "calls that may wait for a worker"),
    "default_timeout": (_integer(1), "SECONDS", "the deadline of a call that names none"),
    "stall_timeout": (_integer(1), "SECONDS", "how long an upload or download may stand still"),
    "drain_timeout": (_integer(0), "SECONDS", "for calls to finish and kept tensors to be saved"),
    "stop_with_stdin": (_one_of("on", "off"), "on|off", "stop when standard input is closed"),
    "job_retention": (_integer(1, 1 << 32), "SECONDS", "how long a job is kept after its end"),
    "user_max_calls": (_integer(0), "N", "each user's requests in flight"),
    "user_max_jobs": (_integer(0), "N", "each user's unfinished jobs"),
    "user_max_buffer_bytes": (_integer(0), "N", "each user's bodies and replies in flight"),
    "user_max_kept_bytes": (_integer(0), "N", "what each user has made with `keep`"),
    "user_max_storage_bytes": (_integer(0), "N", "each user's stored tensors, programs and jobs"),
}


_KEY_ACTIONS = {
    "create": "make a key for this user, and print it",
    "list": "show all keys, or this user's",
    "revoke": "end this user's key at once",
}


def _add_flag(parser: argparse.ArgumentParser, name: str, default: object) -> None:
    parse, placeholder, meaning = _FLAGS[name]
    shown = "" if default is None else f" (default: {str(default).replace('%', '%%')})"
    parser.add_argument(
        f"--{name.replace('_', '-')}",
        type=parse,
        metavar=placeholder,
        default=argparse.SUPPRESS,
        help=meaning + shown,
    )


def _add_node_command(node: argparse.ArgumentParser) -> None:
    role = node.add_mutually_exclusive_group(required=True)
    role.add_argument("--head", type=_address, metavar="IP:PORT", help="start a cluster here")
    role.add_argument("--join", type=_address, metavar="HOST:PORT", help="join that head's cluster")
    node.add_argument("--ip", help="with --join: where other nodes reach this one")
    node.add_argument("--cpus", type=_integer(0), metavar="N", help="cores to use (default: all)")


def _parser() -> argparse.ArgumentParser:
    defaults = Settings()
    parser = argparse.ArgumentParser(
        prog="gradwire-server",
        description="Serve tensor ops and their gradients over HTTP.",
        epilog="Each flag is also an environment variable: GRADWIRE_PORT, GRADWIRE_STATE_DIR, ...",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=app.__version__)
    for name in _FLAGS:
        holders = (defaults, defaults.limits, logs.LogSettings())
        _add_flag(parser, name, next(getattr(h, name) for h in holders if hasattr(h, name)))
    commands = parser.add_subparsers(dest="command", title="commands, in place of serving")
    commands.add_parser("openapi", help="print the OpenAPI document")
    commands.add_parser("selftest", help="check the kernels on each device, and show their speed")
    _add_node_command(commands.add_parser("node", help="run a node of a Ray cluster"))
    backup = commands.add_parser("backup", help="copy the state folder, also while a server runs")
    backup.add_argument("target", type=_path, metavar="DIR", help="a new or empty folder")
    check = commands.add_parser("check", help="read all that is stored, and say what is damaged")
    for command in (backup, check):
        _add_flag(command, "state_dir", defaults.state_dir)
    keys = commands.add_parser("keys", help="make, list and revoke keys, also while a server runs")
    _add_flag(keys, "state_dir", defaults.state_dir)
    actions = keys.add_subparsers(dest="action", required=True)
    for action, meaning in _KEY_ACTIONS.items():
        command = actions.add_parser(action, help=meaning, description=meaning)
        command.add_argument("name", nargs="?" if action == "list" else None, metavar="NAME")
        command.add_argument(
            "--admin",
            action="store_true",
            help="an admin's key" if action == "create" else argparse.SUPPRESS,
        )
        _add_flag(command, "state_dir", defaults.state_dir)
    return parser


def _settings(arguments: argparse.Namespace) -> tuple[Settings, logs.LogSettings]:
    values = {}
    for name, (parse, _, _) in _FLAGS.items():
        variable = f"GRADWIRE_{name.upper()}"
        if name in arguments:
            values[name] = getattr(arguments, name)
        elif os.environ.get(variable):
            try:
                values[name] = parse(os.environ[variable])
            except argparse.ArgumentTypeError as error:
                raise SetupError(f"{variable}: {error}") from None
    limits = {f.name: values.pop(f.name) for f in dataclasses.fields(Limits) if f.name in values}
    logged = {name: values.pop(name) for name in list(values) if name.startswith("log_")}
    return Settings(**values, limits=Limits(**limits)), logs.LogSettings(**logged)


def _open_keys(state_dir: Path, action: str, name: str, admin: bool) -> None:
    if action == "revoke":
        database.require(state_dir)
    is_new = database.is_new(state_dir)
    # Listing a new folder is no error, as scripts do that to learn whether to make the first key.
    if action == "create" or not is_new:
        with closing(database.connect(state_dir, upgrade=False)) as connection:
            _manage_keys(Keys(connection), action, name, admin)
    if is_new:
        note = f"no server has used {state_dir} yet; for another folder, give --state-dir"
        print(f"gradwire-server: {note}", file=sys.stderr)


def _manage_keys(keys: Keys, action: str, name: str, admin: bool) -> None:
    if action == "list":
        for record in keys.records():
            if not name or name == record.owner:
                state = f"revoked {record.revoked}" if record.revoked else "live"
                role = "admin" if record.admin else "user"
                print(record.owner, role, f"created {record.created}", state, sep="\t")
    elif action == "create":
        print(keys.create(name, admin))
    else:
        keys.revoke(name)


def _check(state_dir: Path, verdict: str) -> None:
    from app.store.check import check

    report = check(state_dir)
    for line in (*report.faults, *(f"note: {note}" for note in report.notes)):
        print(line)
    if report.faults:
        raise SetupError(verdict)
    print(f"{state_dir} is sound; tensors: {report.tensors}, jobs: {report.jobs}")


def _back_up(state_dir: Path, target: Path) -> None:
    from app.store.backup import back_up

    back_up(state_dir, target)
    _check(target, f"the backup is made, but with the damage above; now check {state_dir} too")


def _test_devices() -> None:
    from app.kernels.cuda.driver import find_gpus
    from app.pool.process import ENTRY_POINT

    gpus = find_gpus()
    if gpus.obstacle:
        print(f"No GPU is tested: {gpus.obstacle}")
    failed = []
    for device in ("cpu", *(f"cuda:{number}" for number in range(gpus.usable))):
        # Each has a process of its own, as in a server.
        if subprocess.run([sys.executable, ENTRY_POINT, "test-device", device]).returncode:
            failed.append(device)
    if failed or (gpus.extra and gpus.obstacle):
        raise SetupError(f"the self-test failed on {', '.join(failed) or 'the GPUs'}")


def _run(arguments: argparse.Namespace) -> None:
    settings, log_settings = _settings(arguments)
    if arguments.command == "keys":
        _open_keys(settings.state_dir, arguments.action, arguments.name, arguments.admin)
        return
    if arguments.command == "backup":
        _back_up(settings.state_dir, arguments.target)
        return
    if arguments.command == "selftest":
        _test_devices()
        return
    if arguments.command == "check":
        _check(settings.state_dir, f"{settings.state_dir} has the damage above")
        return

    # Imported late, so that `keys` and `--help` answer at once.
    if arguments.command == "node":
        from app.pool.cluster.launcher import become_a_node

        head = arguments.head or arguments.join
        become_a_node(head, bool(arguments.head), arguments.ip, arguments.cpus)

    machine.make_room()
    from app.api.routes import create_app
    from app.api.server import serve

    if arguments.command == "openapi":
        print(json.dumps(create_app().openapi(), indent=1))
    else:
        logs.set_up_server(log_settings)
        serve(settings)


def main() -> None:
    try:
        _run(_parser().parse_args())
    except (SetupError, sqlite3.Error) as error:
        sys.exit(f"gradwire-server: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
