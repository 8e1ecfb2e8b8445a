import torch
from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments

config = Qwen2Config(num_hidden_layers=2, hidden_size=512, intermediate_size=2048, use_cache=False)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, [48, 400])]
args = TrainingArguments("out", per_device_train_batch_size=24, max_steps=2, save_strategy="no", report_to="none")
Trainer(model=model, args=args, train_dataset=data).train()
