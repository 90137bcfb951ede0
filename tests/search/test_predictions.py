"""What the shared model predicts for a shape that it has never seen, from made-up trials of real schedules."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import xgboost

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation
from tunefarm.kernels.backends import space_for
from tunefarm.model.booster import matrix
from tunefarm.model.quality import trusted_speedup
from tunefarm.model.shared import SharedModel
from tunefarm.search.active_learning import disagreement, novelty, shapes_near
from tunefarm.search.pool import PooledTrial, ProblemTraits, Sample
from tunefarm.search.proposing import Search
from tunefarm.search.training import TrainingSet

TARGET = made_up_target()
NEW = space_for(Problem(tunefarm.matmul(90, 140, 70), TARGET))


def trained(shapes, speedup):
    """`speedup` gives what a config gains over its estimate, on the shape with that number."""
    samples, rng = [], random.Random(0)
    for number in range(shapes):
        problem = Problem(tunefarm.matmul(48 + 12 * number, 128, 64), TARGET)
        space = space_for(problem)
        varied = ({**space.mutate(space.default(), rng), "unroll": rng.choice((1, 2, 4))} for _ in range(40))
        times_us = [(one, 100 / space.estimate(one) / speedup(one, number)) for one in (space.default(), *varied)]
        trials = [
            PooledTrial(space.schedule(one).digest, Observation(one, own, times_us[0][1])) for one, own in times_us
        ]
        samples.append(Sample(problem, trials))
    model = TrainingSet(samples).train()
    return SharedModel.from_bundle(model.to_bundle("cpu.contraction", 1))


def unrolling_pays(config, _):
    return 1.3 if config["unroll"] == 4 else 1


def predicted(model):
    return Search(NEW, TARGET.name, model).predict()


def test_a_gain_that_holds_on_held_out_shapes_is_served():
    assert NEW.default()["unroll"] != 4 == predicted(trained(8, unrolling_pays))["unroll"]


def test_the_default_stays_if_the_gain_was_seen_on_too_few_shapes_or_is_a_loss_on_some():
    def sometimes(config, number):
        return 1 if config["unroll"] != 4 else 0.8 if number % 3 == 1 else 1.5

    for model in (trained(2, unrolling_pays), trained(9, sometimes)):
        rows = [NEW.features({**NEW.default(), "unroll": unroll}) for unroll in (4, 2)]
        assert np.divide(*model.predict(rows, TARGET.name).speed) > 1.05
        assert predicted(model) == NEW.default()


def test_only_speedups_that_came_true_are_trusted():
    assert trusted_speedup([(1.04, 1.03), (1.05, 1.05), (1.3, 1.2)]) == 1.03
    assert trusted_speedup([(1.07, 0.9), (1.12, 1.1), (1.2, 1.05), (1.3, 1.2)]) == 1.1
    assert trusted_speedup([(1.2, 1.0)] * 9) == trusted_speedup([]) == math.inf


def test_far_from_its_few_trials_the_saved_model_alone_follows_the_analytic_policy():
    bundle, rng = trained(1, lambda *_: 1).to_bundle("cpu.contraction", 1), random.Random(1)
    rows = [NEW.features(NEW.sample(rng)) for _ in range(200)]
    inputs = matrix(rows, [one.name for one in bundle.inputs])
    speeds = xgboost.Booster(model_file=bytearray(bundle.model)).inplace_predict(inputs, validate_features=False)[:, 0]
    assert np.corrcoef(speeds, [row["estimate"] for row in rows])[0, 1] > 0.98


def test_the_model_is_least_sure_far_from_the_pool_and_where_it_departs_from_the_policy():
    asked = Problem(tunefarm.matmul(64, 128, 64), TARGET)
    near = {one.workload.extents: one for one in shapes_near(asked)}
    assert set(near) == {(1, 64, 128, 64), (1, 32, 128, 64), (1, 128, 128, 64)}
    pooled = [ProblemTraits.of(near[1, 32, 128, 64])]
    assert [novelty(near[1, rows, 128, 64], pooled) for rows in (32, 64, 128)] == pytest.approx([0, 1, 2])
    agreeing, departing = (disagreement(NEW, TARGET.name, trained(4, one)) for one in (lambda *_: 1, unrolling_pays))
    assert departing > 1.5 * agreeing
    for large in (tunefarm.matmul(3000, 3000, 3000), tunefarm.softmax(1024, 250_000)):
        assert shapes_near(Problem(large, TARGET)) == []


def test_a_model_from_before_predictions_were_checked_serves_none():
    bundle = trained(8, unrolling_pays).to_bundle("cpu.contraction", 1)
    trees = xgboost.Booster(model_file=bytearray(bundle.model))
    trees.set_attr(min_speedup=None)
    assert predicted(SharedModel.from_bundle(replace(bundle, model=bytes(trees.save_raw("ubj"))))) == NEW.default()


def test_importances_tell_what_was_learned_and_not_what_training_started_from():
    assert next(iter(trained(4, unrolling_pays).top_features(1))) == "unroll"
