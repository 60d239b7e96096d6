"""A mixture of experts in format 1, which the frozen sample lacks."""

import json
from pathlib import Path

import centrifuge

SAMPLE = Path(__file__).parents[1] / "samples/bof4-v1"


def saved_as_version_1(model, folder):
    """Its experts were dense, though its config did not say so."""
    centrifuge.quantize(model, centrifuge.BOF4Config(skip="experts", column_scales=False)).save_pretrained(folder)
    own, old = (json.loads((x / "config.json").read_text()) for x in (folder, SAMPLE))
    (folder / "config.json").write_text(json.dumps(own | {"quantization_config": old["quantization_config"]}))
    return model
