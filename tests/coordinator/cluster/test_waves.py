import json

import pytest

from conftest import moved
from rig import Rig


@pytest.mark.parametrize("tight", ["server", "edge-1"])
def test_an_audit_over_a_nodes_budget_runs_in_waves_and_finds_the_same(site, tmp_path, tight):
    folder = moved(site.fleet.folder, tmp_path / "site")
    config = folder / tight / "node.toml"
    config.write_text(config.read_text().replace("[limits]", "[limits]\njob_mib = 1"))
    asked = {"forget": [0, 1, 2]}
    with Rig(folder) as rig:
        found = rig.site.audit(**asked)
        log = [json.loads(line) for line in rig.nodes[tight].errors.splitlines()]
    assert any("job_mib" in entry.get("error", "") for entry in log)
    assert found.rows == site.audit(**asked).rows
