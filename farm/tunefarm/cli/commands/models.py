"""The commands that show and manage cost models."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tunefarm.cli import options as o
from tunefarm.cli.display import print_fields, print_json, print_table, say, when
from tunefarm.core.reports import ModelInfo, Quality
from tunefarm.core.wording import model_verdict

app = typer.Typer(no_args_is_help=True, help="Show and manage the shared cost models.")

Name = Annotated[
    str | None, Argument(metavar="MODEL", help="An id, or a template for its promoted model. Default: the only one.")
]


@app.command("list")
def list_(tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False) -> None:
    """List the stored models, newest first."""
    with o.open_models(tracker, token_file) as models:
        _print_list(models.all(), as_json)


@app.command()
def show(
    name: Name = None, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """Print how well a model ranked trials when it was made, and the features that matter to it."""
    with o.open_models(tracker, token_file) as models:
        _print_model(models.find(name), as_json)


@app.command()
def train(
    template: Annotated[
        str | None, Argument(metavar="FAMILY", help="A template, such as cpu.contraction. Default: all.")
    ] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Train on the pooled trials now. The new model is promoted if it ranks held-out trials no worse."""
    with o.open_models(tracker, token_file) as models:
        _print_list(models.train(template), as_json)


@app.command("eval")
def eval_(
    name: Annotated[str | None, Argument(metavar="MODEL", help="An id, a template, or a bundle's folder.")] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Judge a model on today's held-out trials, beside the promoted one. Nothing is stored."""
    from tunefarm.formats.model_folder import read_bundle

    is_folder = name and ("/" in name or (Path(name).is_dir() and not name.isdecimal()))
    bundle = read_bundle(Path(name)) if name and is_folder else None
    with o.open_models(tracker, token_file) as models:
        _print_model(models.evaluate(bundle or models.find(name)), as_json)


@app.command()
def export(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    name: Name = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Write a model's bundle: the XGBoost model, input_spec.json and output_spec.json."""
    from tunefarm.formats.model_folder import write_bundle

    with o.open_models(tracker, token_file) as models:
        info = models.find(name)
        write_bundle(models.bundle(info), output)
    _warn_of_outdated([info])
    if as_json:
        print_json(info)
    else:
        print(f"exported model {info.id} for {info.family} to {output}")


@app.command("import")
def import_(
    folder: Annotated[Path, Argument(metavar="DIR", help="A bundle, as `model export` writes one.")],
    force: Annotated[bool, Option("--force", help="Promote it even if it ranks worse.")] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Store a bundle, and promote it if it ranks held-out trials no worse."""
    from tunefarm.formats.model_folder import read_bundle

    bundle = read_bundle(folder)
    with o.open_models(tracker, token_file) as models:
        info = models.adopt(bundle, force)
    _print_model(info, as_json)
    if info.state != "promoted":
        say("error: it ranks the held-out trials worse, so it is not promoted; --force promotes it anyway")
        raise typer.Exit(1)


@app.command()
def rollback(
    name: Annotated[str | None, Argument(metavar="MODEL", help="A template, or the id of the model to go to.")] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Go back to the model that was promoted before, or to any stored one."""
    with o.open_models(tracker, token_file) as models:
        _print_model(models.roll_back(name), as_json)


def _warn_of_outdated(found: list[ModelInfo]) -> None:
    from tunefarm.kernels.backends import outdated

    for reason in dict.fromkeys(filter(None, (outdated(one.family, one.template_version) for one in found))):
        say(f"warning: {reason}")


def _print_list(found: list[ModelInfo], as_json: bool) -> None:
    _warn_of_outdated(found)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            one.id,
            one.family,
            one.state,
            one.source,
            when(one.created_unix_s),
            one.trials or None,
            held and f"{held.pairs_in_order:.1%}",
            analytic and f"{analytic.pairs_in_order:.1%}",
            held and held.trials,
            one.template_version,
        )
        for one in found
        for held, analytic in [(one.report.held_out, one.report.analytic)]
    ]
    headings = (
        "MODEL",
        "FAMILY",
        "STATE",
        "SOURCE",
        "MADE",
        "TRIALS",
        "PAIRS IN ORDER",
        "WITH NO MODEL",
        "HELD OUT",
        "VERSION",
    )
    print_table(headings, rows, "no model yet; tune a workload, or import a recording")


def _print_model(info: ModelInfo, as_json: bool) -> None:
    _warn_of_outdated([info])
    if as_json:
        print_json(info)
        return
    report, made = info.report, f"trained on {info.trials:,} trials" if info.source == "trained" else info.source
    lines = {"model": f"{info.id}: {info.state}; {made}, {when(info.created_unix_s)}" if info.id else "not stored"}
    lines["family"] = f"{info.family}, template version {info.template_version}"
    lines["ranking"] = (
        _quality(report.held_out, "held-out trials") if report.held_out else "no held-out trial to judge it on"
    )
    for name, quality in (("promoted", report.incumbent), ("analytic", report.analytic)):
        lines |= {name: _quality(quality, "of the same")} if quality else {}
    lines |= {"batch": _quality(report.batch, "new trials, scored before training")} if report.batch else {}
    lines |= {"verdict": model_verdict(info)} if report.held_out else {}
    lines["queries"] = (
        f"get its choice where it predicts {report.min_speedup:.2f}× the default's speed or more"
        if report.min_speedup
        else "for a built-in operator get the default, until held-out shapes show that its choices pay"
    )
    lines["features"] = ", ".join(f"{name} {share:.0%}" for name, share in report.features.items()) or "none matters"
    print_fields(lines)


def _quality(quality: Quality, what: str) -> str:
    return (
        f"{quality.pairs_in_order:.1%} of pairs in order, first choice at {quality.first_choice:.1%} of the best speed"
        f" ({quality.trials:,} {what})"
    )
