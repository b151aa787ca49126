# accelerate launch --config_file examples/fsdp.yaml -m hrope_hf train --from CHECKPOINT --data SOURCE --out DIR
# This needs GPUs, and hasn't been run.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  # Version 1 casts buffers to the compute dtype, which would round the rotary matrix.
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
