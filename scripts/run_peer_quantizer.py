"""Quantises a model with a stock recipe of litert-quantizer, for benchmark_quantization.py.

    PEER/bin/python scripts/run_peer_quantizer.py MODEL MODE SAMPLES.npz OUTPUT

The samples' keys are the names of the inputs in the model's one signature.
"""

import importlib
import sys

import numpy as np

RECIPES = {"dynamic": "dynamic_wi8_afp32", "int4": "dynamic_wi4b32_afp32", "int8": "static_wi8_ai8"}


def main(model: str, mode: str, samples: str, output: str) -> None:
    peer = importlib.import_module("litert_quantizer.quantizer").Quantizer(model)
    recipes = importlib.import_module("litert_quantizer.recipe")
    peer.load_quantization_recipe(getattr(recipes, RECIPES[mode])())
    for end in ("INPUT", "OUTPUT"):  # floats, as ours are
        peer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    arrays, ranges = dict(np.load(samples)), None
    if peer.need_calibration:
        rows = [dict(zip(arrays, (a[None] for a in row))) for row in zip(*arrays.values())]
        ranges = peer.calibrate({"serving_default": rows}, num_threads=1)
    peer.quantize(ranges).export_model(output, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
