"""The `gradwire` command: its arguments, and how it ends."""

import argparse
import os
import sys
from typing import NoReturn

import gradwire
from gradwire._command import listings
from gradwire._command.running import run

_RUN_EPILOG = """\
examples:
  gradwire run softmax in.npy axis=0 -o out.npy
  gradwire run segment_reduce t.parquet columns=x:vector,segment_ids:user compact=true -o out.arrow
  gradwire run softmax data/*.npz -o results

A file is sent as it is: npy, npz, safetensors, Arrow, Parquet, SciPy or JSON, perhaps compressed.
The reply's format follows format=, or else the extension of OUT:
.npy .npz .safetensors .arrow .feather .parquet .json
Many files run as jobs; after an interruption, the same command goes on where it stopped.
`gradwire ops OP` shows an op's inputs and parameters.
"""
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    # Left unset if not given, so that they may stand before or after the command.
    server = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    server.add_argument("--url", help="the server (default: GRADWIRE_URL, then localhost:8000)")
    server.add_argument("--ca-file", help="certificates to trust (default: GRADWIRE_CA_FILE)")
    parser = _Parser(
        prog="gradwire",
        description="Run tensor ops on a gradwire server. The key is read from GRADWIRE_KEY.",
        parents=[server],
    )
    parser.add_argument("--version", action="version", version=f"gradwire {gradwire.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=[server])

    running = add("run", "run an op or a program on files")
    running.usage = "gradwire run OP FILE... [name=value...] [-o OUT] [--url URL]"
    running.epilog, running.formatter_class = _RUN_EPILOG, argparse.RawDescriptionHelpFormatter
    running.add_argument("op", metavar="OP", help="an op, or a stored program")
    running.add_argument("words", nargs="*", default=[], metavar="FILE", help="or name=value")
    running.add_argument(
        "-o", "--out", help="a file, or a folder for many (default: print one file's reply as JSON)"
    )
    add("ops", "list the ops and your programs, or describe one").add_argument(
        "name", nargs="?", metavar="OP"
    )
    for name, summary in (("tensors", "list resident tensors"), ("jobs", "list jobs")):
        add(name, summary).add_argument("--owner", help="another user's, or '*' for all")
    add("status", "show whether the server is ready, and its main limits")
    return parser


def _perform(options: argparse.Namespace) -> bool:
    url, ca_file = getattr(options, "url", None), getattr(options, "ca_file", None)
    with gradwire.Client(url, ca_file=ca_file) as client:
        match options.command:
            case "run":
                return run(client, options.op, options.words, options.out)
            case "status":
                return listings.status(client)
            case "ops" if options.name:
                listings.op(client, options.name)
            case "ops":
                listings.ops(client)
            case "tensors":
                listings.tensors(client, options.owner)
            case "jobs":
                listings.jobs(client, options.owner)
    return True


def main() -> int:
    parser = _parser()
    options, rest = parser.parse_known_args()
    # argparse leaves over the files and parameters that follow an option.
    if rest and (options.command != "run" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.words = [*getattr(options, "words", ()), *rest]
    try:
        succeeded = _perform(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("gradwire: interrupted; run the same command to go on", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # As under `| head`. Else Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (gradwire.Error, OSError, ValueError) as error:
        print(f"gradwire: {listings.one_line(error)}", file=sys.stderr)
        return 1
    return 0 if succeeded else 1
