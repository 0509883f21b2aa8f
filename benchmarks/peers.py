"""Times the peers: FLA, FlashInfer and PyTorch. Prints one JSON record a line."""

import importlib.metadata
import json
import sys

import ml_dtypes
import numpy as np
import torch

from benchmarks.workloads import (
    TOP_EXPERTS,
    Delta,
    DeltaGradient,
    Grouped,
    Linear,
    Route,
    Sample,
    chosen,
)

REPEATS = 10


def kernel_time(function, *arguments):
    """The results, and the mean over runs of the summed kernel time in microseconds."""
    for _ in range(3):
        results = function(*arguments)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            function(*arguments)
        torch.cuda.synchronize()
    return results, sum(event.device_time_total for event in profile.key_averages()) / REPEATS


def fla(work, q, k, v, g, beta, state, *cotangents):
    from fla.ops import gated_delta_rule as rules

    rule = (
        rules.chunk_gated_delta_rule if work.length > 1 else rules.fused_recurrent_gated_delta_rule
    )
    return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)


def torch_route(work, logits, bias):
    scores = logits.sigmoid()
    indices = (scores + bias).topk(TOP_EXPERTS).indices
    weights = scores.gather(1, indices)
    return indices, weights / weights.sum(1, keepdim=True)


def torch_sample(work, logits, uniform):
    values, indices = logits.topk(work.top_k) if work.top_k else logits.sort(descending=True)
    running = values.softmax(1).cumsum(1)
    nucleus = running.gather(1, (running < work.top_p).sum(1, keepdim=True))
    return (indices.gather(1, (running < uniform[:, None] * nucleus).sum(1, keepdim=True))[:, 0],)


def flashinfer_sample(work, logits, uniform):
    from flashinfer import sampling

    if work.top_k:
        return (sampling.top_k_top_p_sampling_from_logits(logits, work.top_k, work.top_p),)
    return (sampling.top_p_sampling_from_probs(sampling.softmax(logits), work.top_p),)


def cublas(work, x, *weights):
    return [torch.nn.functional.linear(x, weight) for weight in weights]


def grouped_mm(work, x, weights, ends):
    return (torch._grouped_mm(x, weights.transpose(1, 2), offs=ends),)


PEERS = {
    Delta: {"fla-core": fla},
    DeltaGradient: {"fla-core": fla},
    Route: {"torch": torch_route},
    Sample: {"torch": torch_sample, "flashinfer-python": flashinfer_sample},
    Linear: {"torch": cublas},
    Grouped: {"torch": grouped_mm},
}


def on_gpu(array):
    tensor = torch.from_numpy(array.astype(np.float32)).cuda()
    return tensor.bfloat16() if array.dtype == ml_dtypes.bfloat16 else tensor


def arguments_of(work, inputs):
    if isinstance(work, Linear):
        weight = on_gpu(work.dense(inputs)).bfloat16()
        return on_gpu(inputs[0]), *(weight.clone() for _ in range(work.copies))
    if isinstance(work, Grouped):
        ends = np.bincount(inputs[2], minlength=work.shape[0]).cumsum()
        return on_gpu(inputs[0]), on_gpu(inputs[1]), on_gpu(ends).int()
    return map(on_gpu, inputs)


def main():
    for work in chosen(sys.argv[1:]):
        inputs = work.inputs()
        for package, peer in PEERS[type(work)].items():
            try:
                name = f"{package} {importlib.metadata.version(package)}"
            except importlib.metadata.PackageNotFoundError:
                print(f"{package} is not installed: skipping it on {work.name}", file=sys.stderr)
                continue
            results, time = kernel_time(peer, work, *arguments_of(work, inputs))
            time /= getattr(work, "copies", 1)
            check = work.error_of_own_draw if peer is flashinfer_sample else work.error
            error = float(check(inputs, [x.float().cpu().numpy() for x in results]))
            print(
                json.dumps({"work": work.name, "by": name, "time": time, "error": error}),
                flush=True,
            )


if __name__ == "__main__":
    with torch.no_grad():
        main()
