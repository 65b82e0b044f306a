import json
import os
import subprocess
import sys

import pytest

import bitkiln
from layers import gptq
from models import PROMPT, write_pair

_RANK = """
import json, sys, torch, bitkiln
rank, store, *models = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
for path in models:
    model = bitkiln.from_pretrained(path, tp_plan="auto", device_map="cpu")
    tokens = model.generate(torch.tensor(json.loads(input())), max_new_tokens=8, pad_token_id=0)
    size = sum(getattr(module, "nbytes", 0) for module in model.modules())
    print(json.dumps([tokens.tolist(), size]))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_generate_the_tokens_of_one(tmp_path):
    def partly_dense(name, k, n):
        return None if "1.self_attn" in name else gptq(k, n, group_size=32)

    wide = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    models = [
        write_pair(tmp_path / "a", "qwen2", partly_dense, **wide)[0],
        write_pair(tmp_path / "b", "qwen3_moe", moe_intermediate_size=256, **wide)[0],
    ]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _RANK, str(rank), tmp_path / "store", *models],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            print(*[PROMPT.tolist()] * len(models), sep="\n", file=rank.stdin, flush=True)
        outputs = [rank.communicate(timeout=300)[0].splitlines()[-len(models) :] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for path, *lines in zip(models, *outputs, strict=True):
        model = bitkiln.from_pretrained(path)
        whole = sum(getattr(module, "nbytes", 0) for module in model.modules())
        for tokens, size in map(json.loads, lines):
            assert tokens == model.generate(PROMPT, max_new_tokens=8, pad_token_id=0).tolist()
            assert size < 0.55 * whole


def test_tp_plan_needs_a_process_group(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(bitkiln.Error, match="torchrun"):
        bitkiln.from_pretrained(tmp_path, tp_plan="auto")
