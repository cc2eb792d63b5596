"""llama.cpp's converter, for a model whose tokenizer is not that of its family.

Takes llama.cpp's folder, and then the converter's own arguments.
"""

import importlib
import runpy
import sys

source = sys.argv.pop(1)
sys.path[:0] = [source, f"{source}/gguf-py"]

plain = importlib.import_module("conversion.base").TextModel
plain.get_vocab_base_pre = lambda self, tokenizer: "smollm"
for module, names in {
    "gemma": ("Gemma2Model", "Gemma4Model"),
    "glm": ("Glm4MoeModel",),
    "phi": ("Phi3MiniModel",),
}.items():
    for name in names:
        family = getattr(importlib.import_module(f"conversion.{module}"), name)
        family.set_vocab = plain._set_vocab_gpt2
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
