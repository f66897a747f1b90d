"""The command `report`: what converting a checkpoint would save, and what it would cost."""

import functools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax

import jax_mxquant as mx
from jax_mxquant import _terminal
from jax_mxquant._arrays import arguments
from jax_mxquant._cli import sqnr
from jax_mxquant._cli.matrices import Matrices
from jax_mxquant._cli.sqnr import Power
from jax_mxquant._spec.formats import Format, as_format
from jax_mxquant.checkpoint import _layers, _sources
from jax_mxquant.checkpoint._catalog import Catalog
from jax_mxquant.checkpoint._layers import Choice
from jax_mxquant.checkpoint._reading import Reader
from jax_mxquant.checkpoint._sources import Source

_WORST = 5


def run(path: Path, formats: list[str], as_json: bool) -> None:
    report = _measure(path, {name: as_format(name, "--format") for name in formats})
    if as_json:  # JSON has no infinity.
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))
    else:
        print(*_lines(report), sep="\n")


def _measure(path: Path, formats: dict[str, Format]) -> dict[str, Any]:
    catalog = _sources.catalog_of(path)
    matrices = Matrices.of(catalog)
    choices, refusals = {}, {}
    for label, format in formats.items():
        try:
            choices[label] = Source.of(path, catalog).choose(format)
        except (FileNotFoundError, ValueError) as error:
            refusals[label] = str(error)
            types = {name: catalog.tensors[name].type for name in matrices.floats}
            choices[label] = _layers.estimate(types, format)
    powers = _powers(catalog, formats, choices)
    figures = {
        label: _figures(catalog, format, choices[label], powers[label])
        for label, format in formats.items()
    }
    for label, own in figures.items():
        spoiled = [f"{name!r} holds NaN or infinity" for name in own["not_finite"]]
        own["refusal"] = refusals.get(label) or next(iter(spoiled), None)
    return {
        "checkpoint": str(path),
        "bytes": sum(map(catalog.nbytes, catalog.entries)),
        "already_quantized": [_stored(catalog, name) for name in matrices.mx + matrices.others],
        "formats": figures,
    }


def _stored(catalog: Catalog, name: str) -> dict[str, Any]:
    weight = catalog.entries[name]
    kind = weight.convention.format if weight else catalog.tensors[name].type.dtype
    return {"name": name, "format": kind.name, "mx": bool(weight), "bytes": catalog.nbytes(name)}


def _powers(
    catalog: Catalog, formats: dict[str, Format], choices: dict[str, Choice]
) -> dict[str, dict[str, Power]]:
    types = {name: tensor.type for name, tensor in catalog.tensors.items()}
    labels = defaultdict(list)
    for label, format in formats.items():
        for group in _layers.fused(choices[label].chosen, types, format):
            labels[group].append(label)
    sizes = {group: sum(types[name].nbytes for name in group) for group in labels}
    powers: dict[str, dict[str, Power]] = {label: {} for label in formats}
    reader = Reader(catalog.tensors)
    with _terminal.progress_in_bytes(sum(sizes.values())) as bar:
        for group in labels:
            with reader:
                joined, spans = reader.joined(group)
            x = jax.device_put(joined)
            for label in labels[group]:
                rule = arguments.as_weight_scale_rule(None, formats[label])
                restored = mx.fake_quantize(x, label, scale_rule=rule)
                powers[label].update(zip(group, sqnr.powers(x, restored, spans), strict=True))
            bar.update(sizes[group])
    return powers


def _figures(
    catalog: Catalog, format: Format, choice: Choice, powers: dict[str, Power]
) -> dict[str, Any]:
    sizes = {name: catalog.nbytes(name) for name in catalog.entries}
    sizes |= {name: _layers.nbytes(catalog.tensors[name].type.shape, format) for name in powers}
    finite = {name: power for name, power in powers.items() if power.is_finite}
    total = functools.reduce(Power.plus, finite.values(), Power())
    tensors = [
        {"name": name, "sqnr_db": finite[name].sqnr_db, "bytes": sizes[name]}
        for name in sorted(finite, key=lambda name: finite[name].sqnr_db)
    ]
    return {
        "bytes": sum(sizes.values()),
        "sqnr_db": total.sqnr_db if finite else None,
        "tensors": tensors,
        "not_finite": [name for name in powers if name not in finite],
        "left": choice.left,
    }


def _lines(report: dict[str, Any]) -> list[str]:
    formats = report["formats"]
    lines = [f"{_terminal.printable(report['checkpoint'])}: {_terminal.size(report['bytes'])}"]
    rows = [
        [
            label,
            str(len(each["tensors"])),
            _terminal.size(each["bytes"]),
            sqnr.decibels(each["sqnr_db"]),
        ]
        for label, each in formats.items()
    ]
    lines += _terminal.table([["format", "matrices", "size", "SQNR"], *rows])
    # What several formats have in common is said once.
    sections: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for label, each in formats.items():
        if worst := [t for t in each["tensors"][:_WORST] if math.isfinite(t["sqnr_db"])]:
            lines += ["", f"Worst in {label}:"]
            lines += [
                f"  {sqnr.decibels(t['sqnr_db'])}  {_terminal.printable(t['name'])}" for t in worst
            ]
        left = each["left"] | dict.fromkeys(
            each["not_finite"], "NaN or infinity, which convert refuses"
        )
        if left:
            sections["Left as they are in {}:", *_terminal.by_reason(left)].append(label)
        if each["refusal"]:
            heading = "An estimate for {}, since convert refuses this checkpoint as it is:"
            sections[heading, f"  {_terminal.printable(each['refusal'])}"].append(label)
    for (heading, *body), labels in sections.items():
        lines += ["", heading.format(", ".join(labels)), *body]
    kinds = {
        each["name"]: each["format"] if each["mx"] else f"{each['format']}, not read as MX"
        for each in report["already_quantized"]
    }
    return lines + (["", "Already quantized:", *_terminal.by_reason(kinds)] if kinds else [])
