"""Records this version of the library. Run it at each release, on the oldest Keras:

    .venv-oldest/bin/python -m tests.released.write

It makes the folder for `__version__`, and refuses if that exists, so that later code cannot write
files in an earlier release's name.
"""

import json
import pathlib
import shutil
import sys
import tempfile

import keras
import numpy as np

import sampled_seq_loss as ssl
from tests.released import FOLDER, models, programs, signatures


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def write_models(folder):
    for name, make in models.MODELS.items():
        keras.utils.clear_session()  # Layers get the same names whatever came before.
        model = make()
        model.fit(models.X, models.Y, epochs=2, verbose=0)
        model.save(folder / f"{name}.keras")
        if name in models.WITH_WEIGHTS:
            model.save_weights(folder / f"{name}.weights.h5")
            models.checkpoint_of(model).write(folder / f"{name}.ckpt")
        np.savez_compressed(folder / name, *models.contents(model))
        write_json(folder / f"{name}.json", models.go_on(model))


def write_recommender(folder):
    recommender = models.towered().recommender(3)
    recommender.save(folder / "recommender.keras")
    write_json(folder / "figures.json", models.served(recommender))


def write_trained(folder, name):
    with tempfile.TemporaryDirectory() as work:
        programs.train_for_use(name, pathlib.Path(work), folder / "model")
        shutil.rmtree(folder / "model/served", ignore_errors=True)  # That is TensorFlow's format.
        for scratch in (".lock", "corpus.npz"):
            (folder / "model" / scratch).unlink(missing_ok=True)
        write_json(folder / "output.json", programs.use(name, pathlib.Path(work), folder / "model"))


def write_loop(folder):
    loop = models.Loop()
    for _ in range(2):
        loop.step()
    loop.checkpoint.write(folder / "checkpoint")
    np.savez_compressed(folder / "contents", *loop.contents())
    write_json(folder / "figures.json", loop.go_on())


def write_example(folder, program):
    with tempfile.TemporaryDirectory() as name:
        path, _ = programs.train(program, pathlib.Path(name), programs.SAVED_STEP)
        shutil.copy(path / "checkpoint.weights.h5", folder)
        path, output = programs.train(program, pathlib.Path(name), programs.RESUMED_STEP)
        np.savez_compressed(folder / "resumed", *programs.arrays_in(path / "checkpoint.weights.h5"))
    write_json(folder / "figures.json", {"perplexity": programs.perplexity_in(output)})


def write_interface(folder):
    interface = {
        "saved classes": models.registered_classes(),
        "names": signatures.public_names(),
        "results": signatures.result_fields(),
        "flags": {program: programs.flags_of(program) for program in programs.PROGRAMS},
    }
    write_json(folder / "interface.json", interface)


def new_folder(path):
    path.mkdir(parents=True)
    return path


def main():
    target = FOLDER / ssl.__version__
    if target.exists():
        sys.exit(f"{ssl.__version__} is already recorded. Raise `__version__` first.")
    print(f"Recording {ssl.__version__} from {ssl.__file__}, on Keras {keras.__version__}")
    # A run that fails leaves no half of a release behind.
    with tempfile.TemporaryDirectory() as name:
        folder = new_folder(pathlib.Path(name) / "release")
        write_models(folder)
        write_loop(new_folder(folder / "loop"))
        for program in programs.TEXTS:
            write_example(new_folder(folder / "examples" / program), program)
        write_recommender(new_folder(folder / "recommender"))
        for used in programs.USES:
            write_trained(new_folder(folder / "trained" / used), used)
        write_interface(folder)
        shutil.copytree(folder, target)


if __name__ == "__main__":
    main()
