"""Writes tests/data/granite.json: the real Granite's top five log-probabilities in transformers, in float32.

Needs torch and transformers. Run `python -m oracles.granite_logprobs` in tests/.
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = [
    "The river rose through the night, and by morning the lower road was under two feet of water. The council "
    "closed the bridge at 6:30 and opened the school as a shelter for the forty families who live along the bank.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
    "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "<|start_of_role|>user<|end_of_role|>Übersetze ins Französische: Das Wetter ist heute schön.<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>Il fait beau aujourd'hui.<|end_of_text|>",
]

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for text in TEXTS:
        tokens = tokenizer.encode(text)
        with torch.no_grad():
            top = model(torch.tensor([tokens])).logits[0].log_softmax(-1).topk(5)
        logprobs = top.values.double().round(decimals=4).tolist()
        cases.append({"text": text, "tokens": tokens, "top_tokens": top.indices.tolist(), "top_logprobs": logprobs})
    (Path(__file__).parents[1] / "data/granite.json").write_text(json.dumps(cases) + "\n")
