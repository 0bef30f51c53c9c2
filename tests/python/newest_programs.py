"""The examples, the benchmark, and frameworks that ask for Gloo, under the real launcher."""
import json
import pathlib
import re
import tempfile
import unittest

import huggingface_hub
import torch
from launch import SOURCE, handled_counts, python, torchrun

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_model():
    """The programs have no network."""
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "generation_config.json",
                                                                    "model.safetensors", "tokenizer*.json"])


class Programs(unittest.TestCase):
    def test_the_training_example_learns(self):
        losses = re.findall(r"loss ([0-9.]+)", torchrun("examples/torch/train.py", "--steps", "11"))
        assert float(losses[-1]) < float(losses[0]), losses

    def test_the_inference_example_generates_what_it_does_under_gloo(self):
        ours, gloos = (re.search("tokens: .+", torchrun("examples/torch/generate.py", "--tokens", "6", "--layers", "2",
                                                        "--backend", name))[0] for name in ("lmngr", "gloo"))
        assert ours == gloos

    def test_the_survivors_example_trains_on(self):
        output = python(SOURCE / "examples/torch/survive.py")
        losses = [float(loss) for loss in re.findall(r"on 2 ranks: loss ([0-9.]+)", output)]
        assert "lost ranks [0]" in output and losses[-1] < losses[0] < float(re.search("loss ([0-9.]+)", output)[1])

    def test_the_benchmark_runs(self):
        output = torchrun("bench/torch/compare.py", "--seconds", "0", "--model", download_model())
        assert len(re.findall(r"[0-9.]+x$", output, re.M)) == 12, output

    def test_the_backend_is_found_by_its_name_alone(self):
        program = ("import torch.distributed as d; d.init_process_group('lmngr', store=d.HashStore(), rank=0, "
                   "world_size=1); d.barrier()")
        assert handled_counts(python("-c", program, LMNGR_REPORT="1")) == [1]

    def test_a_bad_value_of_the_variable_is_explained(self):
        assert "set it to 0 or 1" in python("-c", "import torch", status=1, LMNGR_REPLACE_GLOO="perhaps")

    def test_frameworks_give_gloos_results(self):
        results = []
        for replaces in ("0", "1"):
            with tempfile.TemporaryDirectory() as folder:
                output = torchrun("tests/python/frameworks.py", download_model(), folder, ranks=3,
                                  HF_HUB_OFFLINE="1", LMNGR_REPLACE_GLOO=replaces, LMNGR_REPORT="1")
                results.append(json.loads(pathlib.Path(folder, "results.json").read_text()))
        gloos, ours = results
        torch.testing.assert_close(ours["results"], gloos["results"], rtol=1e-5, atol=1e-5)
        assert not any(gloos["handled"].values()) and all(count >= 10 for count in ours["handled"].values()), results
        assert handled_counts(output)[-1] >= sum(ours["handled"].values()), output
