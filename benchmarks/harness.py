"""lm-evaluation-harness on small local tasks, through transformers and through gatework.

python -m benchmarks.harness hf peer.json  # in an environment with lm-eval and PyTorch
python -m benchmarks.harness gatework peer.json  # with the extra `harness`; fails if they differ
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 96  # so that one text needs several windows, and one context loses its start
TOLERANCE = 1e-3  # of a summed log probability, in float32

STORY = (
    "The ferry left the harbour at dawn, with forty passengers and a load of timber. By noon the "
    "wind had turned, and the captain steered for the lee of the island. They waited there for "
    "two days, fishing and playing cards, until the sea was calm enough to go on. "
)
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a matter of some debate"], 0),
    ("Two plus two equals ", ["five", "four", "twenty-two"], 1),
    ("Which is a fruit?\nA. Iron\nB. Pear\nC. Granite\nAnswer:", ["A", "B", "C"], 1),
    ("Ein Wort mit Umlaut:\n", ["Bär", "Baum", "東京 🗼"], 0),
    (STORY * 2 + "The ferry carried", ["timber", "coal and iron ore", "nothing"], 0),
]
DOCUMENTS = [{"text": text, "choices": choices, "gold": gold} for text, choices, gold in QUESTIONS]
TASKS = {
    "multiple_choice": {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "loglikelihood": {"doc_to_text": "", "doc_to_target": "{{choices[gold]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_text": "text",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": [".", "\n\n"], "max_gen_toks": 12, "do_sample": False},
    },
}


def evaluated(library, folder):
    """Each task's metrics and the model's responses, without and with the chat template."""
    file = folder / "documents.jsonl"
    file.write_text("".join(json.dumps(document) + "\n" for document in DOCUMENTS))
    data = {"data_files": {"test": str(file)}, "cache_dir": str(folder)}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    arguments = {"pretrained": MODEL, "dtype": "float32", "max_length": MAX_LENGTH, "device": "cpu"}
    model = get_model(library)(**arguments)
    manager, found = TaskManager(include_defaults=False), {}
    for chat in False, True:
        kinds = ["multiple_choice", "generate_until"] if chat else TASKS
        tasks = [{"task": kind, "output_type": kind} | shared | TASKS[kind] for kind in kinds]
        options = {"apply_chat_template": chat, "task_manager": manager, "bootstrap_iters": 0}
        run = lm_eval.simple_evaluate(model, tasks=tasks, **options)
        for kind in kinds:
            metrics = {
                name: x for name, x in run["results"][kind].items() if name.endswith(",none")
            }
            found[kind + " in a chat" * chat] = {
                "metrics": {name[:-5]: x for name, x in metrics.items() if "stderr" not in name},
                "responses": [x for one in run["samples"][kind] for x in one["filtered_resps"]],
            }
    return json.loads(json.dumps(found))


def gap(ours, theirs):
    """The largest difference of two numbers. Texts and verdicts must be equal."""
    if isinstance(ours, list):
        return max(gap(*pair) for pair in zip(ours, theirs, strict=True))
    if isinstance(ours, float):
        return abs(ours - theirs)
    return 0.0 if ours == theirs else float("inf")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["hf", "gatework"])
    parser.add_argument("file", type=Path, help="transformers' results: written, and then read")
    arguments = parser.parse_args()
    if arguments.library == "gatework":
        import gatework.harness  # noqa: F401 - registers the model

        peer = json.loads(arguments.file.read_text())
    with tempfile.TemporaryDirectory() as folder:
        found = evaluated(arguments.library, Path(folder))
    if arguments.library == "hf":
        arguments.file.write_text(json.dumps(found))
        return
    gaps = {task: gap(found[task]["responses"], peer[task]["responses"]) for task in peer}
    for task, largest in gaps.items():
        print(f"{task}: {len(peer[task]['responses'])} responses differ by at most {largest:.1e}")
        for name, value in peer[task]["metrics"].items():
            print(f"  {name}: {found[task]['metrics'][name]:.6g}; transformers {value:.6g}")
    sys.exit(not all(largest <= TOLERANCE for largest in gaps.values()))


if __name__ == "__main__":
    main()
