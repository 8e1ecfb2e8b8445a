import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import memkit

memkit.limit(max_memory="2GiB")
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=96, use_cache=False))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, [64, 256])]
args = TrainingArguments("out", per_device_train_batch_size=32, max_steps=2, save_strategy="no", report_to="none")

memkit.protect(Trainer(model=model, args=args, train_dataset=data)).train()
