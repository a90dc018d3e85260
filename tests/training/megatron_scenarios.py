"""Run by test_megatron.py with one megatron-core on the path: trains each scenario in a pipeline
and without one, and prints how they compare."""

import json
import re
import sys
import time
import zlib

import support.megatron_needs  # noqa: F401

# isort: split
import small_gpt
import torch
from megatron.core import parallel_state, tensor_parallel

import shm_tensor
from support.ranks import run_ranks
from support.tensors import HAS_GPU

MICROBATCHES = 8
UNBATCHED = {"batch_p2p_comm": False}
INTERLEAVED = {"virtual_pipeline_model_parallel_size": 2}
OVERLAPPED = INTERLEAVED | UNBATCHED | {"overlap_p2p_comm": True}
VARIABLE = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
SCENARIOS = {
    "1f1b": UNBATCHED,
    "1f1b batched": {},
    "1f1b variable lengths": VARIABLE,
    "1f1b forward only": {"forward_only": True},
    "1f1b deallocating": {"deallocate_pipeline_outputs": True},
    "1f1b bf16": {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16},
    "interleaved": INTERLEAVED | UNBATCHED,
    "interleaved overlapped": OVERLAPPED,
    "interleaved forward only": OVERLAPPED | {"forward_only": True},
    # On two stages, these three are silently wrong over gloo.
    "interleaved overlapped deallocating": OVERLAPPED | {"deallocate_pipeline_outputs": True},
    "interleaved batched": INTERLEAVED,
    "interleaved batched variable lengths": INTERLEAVED | VARIABLE,
}
# Ranks, stages, tensor parallelism, scenarios.
FEW = ["1f1b batched", "interleaved overlapped deallocating"]
LAYOUTS = {
    "2 stages": (2, 2, 1, list(SCENARIOS)),
    "4 stages": (4, 4, 1, list(SCENARIOS)),
    "2 stages, tensor parallel": (4, 2, 2, FEW),
    "2 stages, data parallel": (4, 2, 1, FEW),
}


def named_parameters(chunks):
    """By names that do not depend on how the layers are spread over stages."""
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            if layer := re.match(r"decoder\.layers\.(\d+)", name):
                name = f"{chunk.decoder.layers[int(layer[1])].layer_number}{name[layer.end() :]}"
            yield name, parameter


def watch_passes(chunks):
    """Returns a list that gets (phase, microbatch, chunk) for each pass, as it runs."""
    passes = []

    def after_forward(chunk, _, output):
        index = chunks.index(chunk)
        place = (sum((p[0], p[2]) == ("forward", index) for p in passes), index)
        passes.append(("forward", *place))
        if output.requires_grad:
            output.register_hook(lambda _: passes.append(("backward", *place)))

    for chunk in chunks:
        chunk.register_forward_hook(after_forward)
    return passes


def wrong_labels(passes, since, has_shapes):
    """Lists the kinds of transfer whose labels are not those of the passes that they served."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    last = (parallel_state.get_pipeline_model_parallel_world_size() - 1, max(p[2] for p in passes))
    records = [r for c in shm_tensor.channels() for r in c.history() if r["started"] > since]
    records.sort(key=lambda record: record["started"])
    wrong = []
    for direction, phase, open_end in (
        ("send", "forward", last),
        ("recv", "forward", (0, 0)),
        ("send", "backward", (0, 0)),
        ("recv", "backward", last),
    ):
        truth = [(stage, m, c) for p, m, c in passes if p == phase and (stage, c) != open_end]
        for is_shape in (False, True)[: 1 + has_shapes]:
            labels = [
                (r["stage"], r["microbatch"], r["chunk"] or 0)
                for r in records
                if (r["direction"], r["phase"]) == (direction, phase)
                and r["label"].startswith("the shape of") == is_shape
            ]
            wrong += [f"{direction} {phase}: {labels}, not {truth}"] * (labels != truth)
    return wrong


def train(settings, data_seed):
    settings = dict(settings)
    forward_only = settings.pop("forward_only", False)
    device = torch.device("cuda" if HAS_GPU else "cpu")
    if HAS_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = small_gpt.make_chunks(small_gpt.make_config(num_layers=8, **settings), device)
    shard = parallel_state.get_tensor_model_parallel_rank()
    for name, parameter in named_parameters(chunks):
        torch.manual_seed(
            zlib.crc32(name.encode()) + shard * getattr(parameter, "tensor_model_parallel", 0)
        )
        parameter.data.copy_(torch.randn(parameter.shape) * 0.2)
    torch.manual_seed(data_seed)
    lengths = [9 + i * settings.get("variable_seq_lengths", 0) for i in range(MICROBATCHES)]
    batches = [torch.randint(small_gpt.VOCABULARY, (2, length)).to(device) for length in lengths]
    passes = watch_passes(chunks)
    with torch.set_grad_enabled(not forward_only):
        losses = small_gpt.run_step(chunks, batches, forward_only=forward_only)
    gradients = {name: p.grad for name, p in named_parameters(chunks) if not forward_only}
    return losses, gradients, passes


def tensors_sent():
    return sum(channel.stats()["messages_sent"] for channel in shm_tensor.channels())


def compare(rank, stages, shards, names):
    rank.init_process_group()
    pipelined = {}
    for interleaved in (False, True):
        parallel_state.initialize_model_parallel(shards, stages, 2 if interleaved else None)
        shm_tensor.megatron.enable(pool_bytes=1 << 20)  # After one init, and before the other.
        data_seed = parallel_state.get_data_parallel_rank()
        for name in names:
            if name.startswith("interleaved") == interleaved:
                before, began = tensors_sent(), time.time()
                losses, gradients, passes = train(SCENARIOS[name], data_seed)
                mislabelled = wrong_labels(passes, began, "variable" in name)
                pipelined[name] = (losses, gradients, tensors_sent() - before, mislabelled)
        parallel_state.destroy_model_parallel()

    parallel_state.initialize_model_parallel(shards)
    references, report = {}, {}
    for name, (losses, gradients, sent, mislabelled) in pipelined.items():
        settings = {key: value for key, value in SCENARIOS[name].items() if key not in OVERLAPPED}
        settings.pop("deallocate_pipeline_outputs", None)
        if str(settings) not in references:
            references[str(settings)] = train(settings, data_seed)
        true_losses, true_gradients, _ = references[str(settings)]
        report[name] = {
            "sent": sent,
            "wrong_labels": mislabelled,
            "losses": len(losses),
            "losses_equal": not losses or losses == true_losses,
            "gradients": sum(bool(gradient.any()) for gradient in gradients.values()),
            "wrong_gradients": [
                n for n, g in gradients.items() if not torch.equal(g, true_gradients[n])
            ],
        }
    rank.meet()
    return report


if __name__ == "__main__":
    if not HAS_GPU:
        small_gpt.run_on_cpu()
    layouts = {"2 stages": (2, 2, 1, FEW)} if "--few" in sys.argv else LAYOUTS
    results = {
        layout: run_ranks(lambda rank, rest=rest: compare(rank, *rest), ranks, seconds=280)
        for layout, (ranks, *rest) in layouts.items()
    }
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
