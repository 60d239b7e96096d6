"""Every type of causal language model matches its oracles, or is refused as docs/models.md says."""

import pytest
import sweep
import transformers
from models import skip_unless_causal, without_noise
from tiny import tiny

SAMPLE = "qwen3_next", "gemma4_text", "falcon", "doge", "bart", "ctrl", "zaya", "recurrent_gemma", "deepseek_v32"
LINES = [line.strip("| ").split(" | ") for line in sweep.PAGE.read_text().partition(sweep.START)[2].splitlines()]
TABLE = {kind.strip("`"): row for kinds, *row in LINES if row and kinds[0] == "`" for kind in kinds.split(", ")}


@pytest.mark.parametrize("kind", sweep.KINDS)
@pytest.mark.rare(when=lambda kind: kind not in SAMPLE)
def test_a_type(kind):
    found = sweep.verdicts(kind)
    if f"With transformers {transformers.__version__}," in sweep.PAGE.read_text():
        assert found == TABLE.get(kind)
    elif found is None:
        pytest.skip("the stock model does not build at this size")
    else:
        if "lets a token see later ones" in found[0]:
            skip_unless_causal(without_noise(tiny(kind)))
        assert {x.removeprefix("refused: ") for x in found if x.startswith("refused")} <= set(sweep.CAUSES.values())


def test_the_table_has_no_refusal_without_a_known_cause():
    assert sum(not row[0].startswith("refused") for row in TABLE.values()) >= 145
    assert sum(row[0] in ("in parts", "linears") and row[1] == "by its cache" for row in TABLE.values()) >= 43
    refusals = {x.removeprefix("refused: ") for row in TABLE.values() for x in row if x.startswith("refused")}
    assert refusals <= set(sweep.CAUSES.values())
