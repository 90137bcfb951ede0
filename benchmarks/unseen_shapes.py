"""Ranks each shape's trials with a model that has seen only other shapes.

python -m benchmarks.unseen_shapes RECORDINGS/autotvm_conv2d/V100.csv.gz [--folds 11]
"""

import argparse
import random
from pathlib import Path

import numpy as np

from tunefarm.core.trial import relative_speeds
from tunefarm.formats.recordings.reading import read_recordings
from tunefarm.kernels.backends import space_for
from tunefarm.search.prior import Prior
from tunefarm.search.proposing import Search
from tunefarm.search.replay import sample_recordings
from tunefarm.search.training import TrainingSet

TOPS = (1, 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a recording whose first column names the shape")
    parser.add_argument("--folds", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    shapes, rng = read_recordings(options.file), np.random.default_rng(options.seed)
    random.Random(options.seed).shuffle(shapes)
    scores = {"the shared model": [], "five trials that the search asks for at once": [], "random": []}
    for fold in range(options.folds):
        seen = [shape for number, shape in enumerate(shapes) if number % options.folds != fold]
        model = TrainingSet(sample_recordings(seen)).train()
        for shape in shapes[fold :: options.folds]:
            speeds = relative_speeds([row.result.latency_us for row in shape.rows])
            prior = Prior(space_for(shape.problem), shape.problem.target.name, model)
            order = np.lexsort((rng.random(len(speeds)), -prior.mean([row.config for row in shape.rows])))
            scores["the shared model"].append([speeds[order[:top]].max() for top in TOPS])
            picks = Search(space_for(shape.problem), shape.problem.target.name, model).propose([], [], (), 5, "0")
            asked = speeds[[shape.rows.index(shape.find(config)) for config, _ in picks]]
            scores["five trials that the search asks for at once"].append([asked[:top].max() for top in TOPS])
            scores["random"].append([rng.choice(speeds, (2000, top)).max(axis=1).mean() for top in TOPS])
    print(f"{len(shapes)} shapes, {options.folds} folds\n\n| Ranking | Top 1 | Best of the top 5 |\n|---|--:|--:|")
    for name, rows in scores.items():
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in np.mean(rows, axis=0))} |")


if __name__ == "__main__":
    main()
