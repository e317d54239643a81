"""Commands on a run's history: `analyze` and `export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from milepost._load.exporting import history
from milepost.cli.names import RunName
from milepost.cli.remote import connect_to
from milepost.cli.terminal import AsJson, note, print_fields, print_json
from milepost.errors import InvalidRequest, NotFound
from milepost_core.analysis import gradients, reading
from milepost_core.analysis.export import Format, Kind, write
from milepost_core.protocol import wire
from milepost_core.protocol.telemetry import Analysis, Thresholds

_SPIKES_SHOWN = 5


def analyze(
    source: Annotated[
        str, typer.Argument(help="project/run; or a JSON, JSON Lines or CSV file; or - for stdin.")
    ],
    window: Annotated[
        int, typer.Option(help="How many records before a step make its median.")
    ] = Thresholds.window,
    multiplier: Annotated[float, typer.Option(help="How many medians make a spike.")] = Thresholds.multiplier,
    cap: Annotated[float | None, typer.Option(help="The norm that clipping should keep to.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check gradient norms, and find where a run diverged. Exits 1 if a check fails."""
    thresholds = wire.parse(Thresholds, {"window": window, "multiplier": multiplier, "cap": cap})
    is_file = source == "-" or Path(source).exists() or source.count("/") != 1 or _looks_like_file(source)
    report = _analyze_file(source, thresholds) if is_file else connect_to(source).analysis(thresholds)
    if as_json:
        print_json(report)
    else:
        _print_report(report, thresholds, None if is_file else source)
    if not report.passes():
        raise typer.Exit(1)


def export(
    run: RunName,
    kind: Kind = "steps",
    form: Annotated[Format, typer.Option("--format")] = "jsonl",
) -> None:
    """Write a run's history to standard output."""
    sys.stdout.buffer.writelines(write(history(connect_to(run), kind), kind, form))


def _looks_like_file(source: str) -> bool:
    return source.startswith((".", "/")) or source.lower().endswith(
        (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
    )


def _analyze_file(source: str, thresholds: Thresholds) -> Analysis:
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        found = reading.read_history(data)
    except FileNotFoundError:
        raise NotFound(f"there is no file {source}; a run is named project/run") from None
    except (OSError, InvalidRequest) as error:
        raise InvalidRequest(f"{source}: {error}") from None
    if not data.strip():
        raise InvalidRequest(f"{source} is empty")
    for warning in found.warnings:
        note(f"milepost: {source}: {warning}")
    report = gradients.analyze(found.steps, thresholds, found.metrics)
    if found.metrics and not (report.num_steps or report.loss_metric):
        note(f"milepost: {source}: there is no grad_norm or training loss to check among its metrics")
    return report


def _print_report(report: Analysis, thresholds: Thresholds, run: str | None) -> None:
    if report.loss_metric:
        lines = {"steps": "no step records, so no gradient norms", "loss": f"the metric {report.loss_metric}"}
    else:
        lines = _checks(report, thresholds)
    lines["divergence"] = f"FAILED: {report.divergence.reason}" if report.divergence else "none"
    if run and report.last_healthy_version:
        advice = f"; go back with `milepost rewind {run} --healthy`" * bool(report.divergence)
        lines["last healthy"] = f"{run}@{report.last_healthy_version}{advice}"
    elif run:
        lines["last healthy"] = "no checkpoint"
    print_fields(lines)


def _checks(report: Analysis, thresholds: Thresholds) -> dict[str, str]:
    def verdict(holds: bool, failure: str) -> str:
        return "ok" if holds else f"FAILED: {failure}"

    lines = {"steps": f"{report.num_steps:,}"}
    if report.mean is not None:
        lines["gradient norm"] = f"min {report.min:.4g}, mean {report.mean:.4g}, max {report.max:.4g}"
    spikes = [f"step {spike.step} ({spike.grad_norm:.4g})" for spike in report.spikes[:_SPIKES_SHOWN]]
    more = ", ..." * (report.num_spikes > _SPIKES_SHOWN)
    lines["spikes"] = f"{report.num_spikes:,}: {', '.join(spikes)}{more}" if spikes else "none"
    lines["clipped"] = f"{report.clipped_fraction:.1%} of steps"
    bad_norms = f"{report.num_non_finite:,} not finite" if report.num_non_finite else "some are negative"
    lines["norms"] = verdict(report.all_non_negative, bad_norms)
    lines["clipping"] = verdict(
        report.clipping_non_expansive, "a clipped norm is negative, not finite or above its norm"
    )
    if thresholds.cap is not None:
        lines["cap"] = verdict(not report.max_exceeds_cap, f"a clipped norm is above {thresholds.cap:g}")
    return lines
