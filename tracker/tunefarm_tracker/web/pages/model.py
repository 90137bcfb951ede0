"""The page about the cost models."""

from starlette.requests import Request
from starlette.responses import Response

from tunefarm.core.reports import ModelInfo
from tunefarm.explaining.features import meaning_of
from tunefarm.kernels.backends import outdated
from tunefarm.search.pool import MIN_TRIALS
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.store.tables import models
from tunefarm_tracker.web import charts
from tunefarm_tracker.web.reading import PageReader
from tunefarm_tracker.web.rendering import render


class ModelPage:
    def __init__(self, context: TrackerContext, read: PageReader) -> None:
        self._policy, self._read = context.learner.policy, read

    async def show(self, request: Request) -> Response:
        templates = await self._read(models.current_of_families)
        family = request.query_params.get("family", "")[:200] or next(iter(templates), "")
        if family not in templates:
            return render("model.html", templates=sorted(templates), family=family, model=None, min_trials=MIN_TRIALS)
        shown = (await self._read(models.require, templates[family])).info
        return render(
            "model.html",
            templates=sorted(templates),
            family=family,
            model=shown,
            doubtful=not shown.report.proven,
            unused=self._why_unused(shown),
            chart=charts.predicted_against_measured(shown.report.predicted_us, shown.report.measured_us),
            meanings={name: meaning_of(name) for name in shown.report.features},
        )

    def _why_unused(self, model: ModelInfo) -> str:
        if reason := outdated(model.family, model.template_version):
            return reason
        if not self._policy.inference:
            return "this tracker was started with --no-inference, so no model guides its jobs"
        if (bundle := self._policy.under_training) and bundle.template == model.family:
            return "this tracker was started with --model-under-training, and that model guides its jobs instead"
        if model.state != "promoted":
            return f"this model was {model.state}, so jobs use the template's analytic estimate instead"
        return ""
