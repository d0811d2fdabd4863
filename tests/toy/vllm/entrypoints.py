"""Stands in for the parser of `vllm serve`. Like its neighbours, this one file poses as a whole package."""

import json
import sys
from argparse import ArgumentParser

FlexibleArgumentParser = ArgumentParser
sys.modules |= dict.fromkeys((f"{__name__}.cli", f"{__name__}.cli.serve"), sys.modules[__name__])


def make_arg_parser(parser):
    parser.add_argument("model_tag", nargs="?")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16"], default="auto")
    parser.add_argument("--speculative-config", type=json.loads)
    for name in ("tensor-parallel-size", "pipeline-parallel-size"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--max-num-seqs", type=int)
    for name in ("enforce-eager", "trust-remote-code"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in (
        *("quantization", "enable-chunked-prefill", "max-model-len", "gpu-memory-utilization", "kv-cache-dtype"),
        *("linear-backend", "moe-backend", "load-format", "hf-token", "revision", "chat-template"),
    ):
        parser.add_argument(f"--{name}")
    return parser


def validate_parsed_serve_args(_):
    pass
