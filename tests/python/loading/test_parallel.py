import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bitkiln
from layers import VECTORS, gptq
from models import PROMPT, write_pair

_RANK = """
import json, pathlib, sys, torch, bitkiln
prompt, *models = sys.argv[1:]
for path in models:
    model = bitkiln.from_pretrained(path, tp_plan="auto", device_map="cpu")
    tokens = model.generate(torch.tensor(json.loads(prompt)), max_new_tokens=8, pad_token_id=0)
    size = sum(getattr(module, "nbytes", 0) for module in model.modules())
    report = pathlib.Path(f"{path}.rank{torch.distributed.get_rank()}")
    report.write_text(json.dumps([tokens.tolist(), size]))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_generate_the_tokens_of_one(tmp_path):
    def partly_dense(name, k, n):
        return None if "1.self_attn" in name else gptq(k, n, group_size=32)

    def act_order(name, k, n):
        return gptq(k, n, act_order=True)

    wide = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    # A shard of act-order keeps whole tables, which weigh more in a small layer.
    shares = {
        write_pair(tmp_path / "a", "qwen2", partly_dense, **wide)[0]: 0.55,
        write_pair(tmp_path / "b", "qwen3_moe", moe_intermediate_size=256, **wide)[0]: 0.55,
        write_pair(tmp_path / "c", "mixtral", act_order, **wide)[0]: 0.57,
        # Both ranks have the one key head.
        write_pair(tmp_path / "d", "qwen2", partly_dense, num_key_value_heads=1, **wide)[0]: 0.56,
        # Its cuts are inside blocks of 256. The head stays whole, as does the one key head.
        Path(shutil.copy(VECTORS.parent / "k-quants.gguf", tmp_path)): 0.67,
    }
    (script := tmp_path / "rank.py").write_text(_RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, script, str(PROMPT.tolist()), *shares],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=600,
    )
    for path, share in shares.items():
        model = bitkiln.from_pretrained(path)
        whole = sum(getattr(module, "nbytes", 0) for module in model.modules())
        for rank in range(2):
            tokens, size = json.loads(Path(f"{path}.rank{rank}").read_text())
            assert tokens == model.generate(PROMPT, max_new_tokens=8, pad_token_id=0).tolist()
            assert size < share * whole


def test_tp_plan_needs_a_process_group(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(bitkiln.Error, match="torchrun"):
        bitkiln.from_pretrained(tmp_path, tp_plan="auto")
