#!/usr/bin/env bash
# Train in two processes, on GPUs if there are any and otherwise on the CPU. Arguments go to `hrope train`:
#   examples/train_distributed.sh --data python-stdlib --out runs/ddp --preset demo
exec torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
    -m hrope_hf train "$@"
