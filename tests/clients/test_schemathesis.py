import subprocess
import sys
from pathlib import Path

from tests.helpers import save_stock, stock_model
from tests.serve.service import KEY, running
from tokenmill.checkpoint.folder import ModelFolder


def test_no_generated_request_gets_a_server_error(tmp_path, tokenizer):
    stock = stock_model("qwen3", max_position_embeddings=400)
    with running(ModelFolder.open(save_stock(stock, tokenizer, tmp_path / "model"))) as service:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [
            f"http://127.0.0.1:{service.port}/openapi.json",
            f"-HAuthorization: Bearer {KEY}",
        ]
        command += ["--checks=not_a_server_error", "--max-examples=40", "--seed=1"]
        command += ["--phases=coverage,fuzzing", "--suppress-health-check=all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        counts = service.metrics()
    assert done.returncode == 0, done.stdout[-5000:]
    assert ("errors_total", "500") not in counts
    assert counts["requests_total",] > 50
    assert counts["errors_total", "400"] > 50
