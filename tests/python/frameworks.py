"""torchrun frameworks.py MODEL FOLDER: ordinary uses of transformers and Lightning, in one job to import them once.

It takes 3 ranks, one for each of the model's key-value heads. Nothing here chooses lmngr: it only reads the handled
count if something else has loaded lmngr.
"""
import json
import os
import pathlib
import sys

import lightning
import torch
import torch.distributed as dist
import transformers

MODEL, FOLDER = sys.argv[1:]


def digest(model):
    return [float(parameter.detach().double().sum()) for parameter in model.parameters()]


def trainer():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=2)
    tokens = torch.randint(1000, (12, 16), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(FOLDER, use_cpu=True, max_steps=2, per_device_train_batch_size=2,
                                               optim="sgd", learning_rate=0.01, save_strategy="no", report_to=[])
    training = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row}
                                                                     for row in tokens])
    return training.train().training_loss, digest(model)


def tensor_parallel():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, tp_plan="auto", dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)("The capital of France is", return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=3, do_sample=False).tolist()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def lightning_trainer():
    lightning.seed_everything(0)
    training = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=2, logger=False,
                                 enable_checkpointing=False, enable_progress_bar=False)
    training.fit(model := Classifier(), torch.utils.data.DataLoader(torch.randn(24, 8), batch_size=2))
    return digest(model), training.strategy.reduce(torch.tensor(2 ** dist.get_rank()), reduce_op="mean").item()


def handled():
    return sys.modules["lmngr.torch"].handled() if "lmngr.torch" in sys.modules else 0


report = {"results": {}, "handled": {}}
for use in (trainer, tensor_parallel, lightning_trainer):
    before = handled()
    report["results"][use.__name__] = use()
    report["handled"][use.__name__] = handled() - before
if os.environ["RANK"] == "0":
    pathlib.Path(FOLDER, "results.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
