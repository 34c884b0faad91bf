"""Runs one KerasTuner search as a chief and two workers on this machine.

To use several machines, run `search` on each with the variables that `launch` sets, the chief's
address, and a directory that they share.
"""

import argparse
import os
import socket
import subprocess
import sys

import keras_tuner

import keras_artl as artl


def make_tuner(directory: str, trials: int) -> keras_tuner.Tuner:
    return keras_tuner.RandomSearch(
        artl.ARTLHyperModel(),
        objective=artl.ARTLHyperModel.objective,
        max_trials=trials,
        directory=directory,
        project_name="volcano",
    )


def search(directory: str, trials: int) -> None:
    problem = artl.datasets.paper_problem("volcano", seed=0)
    make_tuner(directory, trials).search(problem.x, problem.y, verbose=0)


def launch(directory: str, trials: int) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {**os.environ, "KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": port}
    chief, *workers = (
        subprocess.Popen([sys.executable, *sys.argv], env={**shared, "KERASTUNER_TUNER_ID": role})
        for role in ("chief", "tuner0", "tuner1")
    )
    try:
        if any(worker.wait() for worker in workers):
            sys.exit("A worker failed.")
    finally:
        for process in (chief, *workers):
            process.terminate()
    tuner = make_tuner(directory, trials)
    completed = sum(trial.status == "COMPLETED" for trial in tuner.oracle.trials.values())
    print(f"{completed} trials completed. Best: {tuner.get_best_hyperparameters()[0].values}")
    problem = artl.datasets.paper_problem("volcano", seed=0)
    print(tuner.get_best_models(1)[0].outliers(problem.x, problem.y))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="output/search")
    parser.add_argument("--trials", type=int, default=12)
    role = search if "KERASTUNER_TUNER_ID" in os.environ else launch
    role(**vars(parser.parse_args()))
