"""What an editor knows of a user's program. It needs `pyright` on the PATH."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jaxops


def test_pyright_infers_the_results_and_reports_the_mistakes(tmp_path):
    shutil.copy(Path(__file__).with_name("typed_program.py"), tmp_path)
    config = {
        "extraPaths": [str(Path(jaxops.__file__).parents[1])],
        "reportUnnecessaryTypeIgnoreComment": "error",
    }
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    command = ["pyright", "--outputjson", "--pythonpath", sys.executable]
    report = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE).stdout)
    found = [(d["range"]["start"]["line"] + 1, d["message"]) for d in report["generalDiagnostics"]]
    assert found == []
    assert report["summary"]["filesAnalyzed"] == 1
