"""Takes a command line through SGLang's own start-up, as far as that needs no GPU."""

import pickle

from sglang.srt import runtime_context
from sglang.srt.server_args import prepare_server_args

from checkpoints import QWEN

FLAG = ["--attention-backend", "ebbtide"]
MTP = ["--speculative-algorithm=NEXTN", "--speculative-num-steps=3"]
MTP += ["--speculative-eagle-topk=1", "--speculative-num-draft-tokens=4"]
NO_LOG = ["--enable-streaming-session"]  # except for a verify, until its commit


def resolve(*options, model=QWEN):
    arguments = prepare_server_args(["--model-path", str(model), "--device=cuda", *options])
    arguments.resolve_once()
    return arguments


def start_scheduler(*options, model=QWEN):
    arguments = pickle.loads(pickle.dumps(resolve(*options, model=model)))
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    return arguments
