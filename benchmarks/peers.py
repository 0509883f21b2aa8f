"""Times the peers: FLA, FlashInfer and PyTorch. Prints one JSON record a line."""

import functools
import importlib.metadata
import json
import sys

import ml_dtypes
import numpy as np
import torch

from benchmarks.workloads import (
    DELTA_HEADS,
    TOP_EXPERTS,
    Delta,
    DeltaGradient,
    DeltaLayer,
    Grouped,
    Linear,
    Route,
    Sample,
    WholeDeltaLayer,
    chosen,
)

REPEATS = 10


def kernel_time(function, *arguments):
    """The results, and the mean over runs of the summed kernel time in microseconds."""
    untouched = [tensor.clone() for tensor in arguments]  # a peer may write in place
    for _ in range(3):
        function(*arguments)
    results = function(*untouched)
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


def fla_layer(work, projected, window, taps, a_log, dt_bias, state):
    from fla.modules.causal_conv1d import causal_conv1d_update
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    key_heads, heads, size, _ = DELTA_HEADS
    qkv, _ = causal_conv1d_update(
        projected[..., : len(taps)], window, None, taps[:, 0], None, "silu"
    )
    beta, g = projected[..., -2 * heads :].chunk(2, dim=-1)
    return fused_recurrent_gated_delta_rule(
        *qkv.unflatten(-1, (-1, size)).split([key_heads, key_heads, heads], dim=2),
        g=g,
        beta=beta,
        A_log=a_log,
        dt_bias=dt_bias,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )


def fla_whole_layer(work, projected, *arrays):
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    out, state = fla_layer(work, projected, *arrays[:-1])
    gate = projected[..., len(arrays[1]) : -2 * DELTA_HEADS[1]].view(out.shape)
    return rms_norm_gated(out, gate, arrays[-1], None, eps=work.eps), state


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
    DeltaLayer: {"fla-core": fla_layer},
    WholeDeltaLayer: {"fla-core": fla_whole_layer},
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
    if isinstance(work, DeltaLayer):  # FLA keeps one more token, and time on the last axis
        window = np.pad(inputs[1], ((0, 0), (1, 0), (0, 0))).swapaxes(1, 2).copy()
        inputs = inputs[0], window, *inputs[2:]
    return map(on_gpu, inputs)


def main():
    for work in chosen(sys.argv[1:]):
        inputs = work.inputs()
        for package, peer in PEERS.get(type(work), {}).items():
            try:
                name = f"{package} {importlib.metadata.version(package)}"
            except importlib.metadata.PackageNotFoundError:
                print(f"{package} is not installed: skipping it on {work.name}", file=sys.stderr)
                continue
            results, time = kernel_time(functools.partial(peer, work), *arguments_of(work, inputs))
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
