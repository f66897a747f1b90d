"""The arguments of `python -m jax_mxquant`. Modules that need safetensors are imported late."""

import argparse
import io
import sys
from pathlib import Path

from jax_mxquant import _terminal
from jax_mxquant._cli import survey

_PROGRAM = "python -m jax_mxquant"
_CHECKPOINT = "a .safetensors or .gguf file, a folder of shards, or their index"
_PATTERN = "such as down_proj or 'layers.0.*'"


def _survey(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description=survey.__doc__,
        epilog=f"To quantize a model, see `{_PROGRAM} report -h` and `{_PROGRAM} convert -h`.",
    )
    parser.add_argument(
        "checkpoint", nargs="?", type=Path, help=f"{_CHECKPOINT} (default: an example)"
    )
    survey.run(parser.parse_args(arguments).checkpoint)


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"{_PROGRAM} report", description="Says what converting a checkpoint would save and cost."
    )
    parser.add_argument("checkpoint", type=Path, help=_CHECKPOINT)
    _add_list(parser, "--format", "F", "the formats to compare (default: mxfp4 mxfp8 nvfp4)")
    parser.add_argument("--json", action="store_true", help="print every figure, for scripts")
    options = parser.parse_args(arguments)
    from jax_mxquant._cli import report

    report.run(options.checkpoint, options.format or ["mxfp4", "mxfp8", "nvfp4"], options.json)


def _convert(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"{_PROGRAM} convert", description="Quantizes a model's linear layers, for transformers."
    )
    parser.add_argument("source", type=Path, help="a Hugging Face model folder")
    parser.add_argument("target", type=Path, help="the folder to make")
    parser.add_argument(
        "--format", metavar="F", default="mxfp4", help="mxfp4 (default), mxfp8 or nvfp4"
    )
    _add_list(parser, "--skip", "PATTERN", f"layers to leave as they are, {_PATTERN}")
    _add_list(parser, "--select", "PATTERN", "the only layers to convert; they must be linear")
    options = parser.parse_args(arguments)
    from jax_mxquant._cli import convert

    convert.run(options.source, options.target, options.format, options.select, options.skip)


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, metavar=metavar, nargs="+", action="extend", default=[], help=help)


def main() -> None:
    arguments = sys.argv[1:]
    command = {"report": _report, "convert": _convert}.get(arguments[0]) if arguments else None
    if len(arguments) == 1 and Path(arguments[0]).exists():  # a checkpoint of that name
        command = None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in any script.
    try:
        command(arguments[1:]) if command else _survey(arguments)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {_terminal.printable(error)}")
