"""One job's part of the training log."""

import logging

from tunefarm.core.schedule import Config
from tunefarm.core.target import Problem
from tunefarm.core.trial import DEVICE_FEATURE, Measurement
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.model.specs import Tensor, default_outputs
from tunefarm.model.training_log import Scores
from tunefarm_tracker.learning.learner import Learner
from tunefarm_tracker.learning.policy import Guidance
from tunefarm_tracker.workers import tasks

log = logging.getLogger(__name__)


class TrialLog:
    def __init__(self, learner: Learner, problem: Problem, context: str) -> None:
        self._learner, self._log, self._context = learner, learner.policy.log, context
        self._space, self._device = tasks.space_of(problem), {DEVICE_FEATURE + problem.target.name: 1.0}
        self._inputs = list(map(Tensor, self._space.feature_names())) if self._log else []

    def add(self, config: Config, guidance: Guidance, scores: Scores, result: Measurement) -> None:
        """A log that cannot be written does not fail the job."""
        if self._log is None:
            return
        latency_us = result.latency_us
        if isinstance(self._space, RangeSpace):
            latency_us = next((one.latency_us for one in result.by_size if one.sizes == self._space.typical), None)
        model, inputs = guidance.model, self._inputs
        if model and self._learner.is_under_training(model):
            named = {tensor.name for tensor in model.inputs}
            inputs = [*model.inputs, *(tensor for tensor in inputs if tensor.name not in named)]
        outputs = model.outputs if model else default_outputs() if guidance.learns else default_outputs(1)
        try:
            self._log.add(
                self._context, inputs, outputs, self._space.features(config) | self._device, scores, latency_us
            )
        except OSError as error:
            log.warning("the rest of job %s is left out of the training log: %s", self._context, error)
            self.close()

    def close(self) -> None:
        if self._log:
            self._log.end(self._context)
        self._log = None
