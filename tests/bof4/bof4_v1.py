"""Models in format 1. The frozen sample has no experts, and its heads are too small for vLLM."""

import json
from pathlib import Path

import centrifuge

SAMPLE = Path(__file__).parents[1] / "samples/bof4-v1"


def saved_as_version_1(model, folder):
    """Its experts were dense, though its config did not say so."""
    skip = ["experts"] * any(name.endswith(".experts") for name, _ in model.named_modules())
    centrifuge.quantize(model, centrifuge.BOF4Config(skip=skip, column_scales=False)).save_pretrained(folder)
    own, old = (json.loads((x / "config.json").read_text()) for x in (folder, SAMPLE))
    (folder / "config.json").write_text(json.dumps(own | {"quantization_config": old["quantization_config"]}))
    return model
