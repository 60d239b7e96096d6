model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/agent.jsonl
output_dir: build/agent
per_device_train_batch_size: 1
gradient_accumulation_steps: 6
num_train_epochs: 1
bf16: false  # so that it runs on a CPU too
